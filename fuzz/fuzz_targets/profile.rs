#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("profile", onggi_fuzz::seeds::profile()), |bytes: &[u8]| {
    onggi_fuzz::checks::profile(bytes);
});
