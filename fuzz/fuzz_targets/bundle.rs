#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("bundle", onggi_fuzz::seeds::bundle()), |bytes: &[u8]| {
    onggi_fuzz::checks::bundle(bytes);
});
