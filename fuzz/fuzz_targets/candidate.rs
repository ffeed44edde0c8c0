#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("candidate", onggi_fuzz::seeds::candidate()), |bytes: &[u8]| {
    onggi_fuzz::checks::candidate(bytes);
});
