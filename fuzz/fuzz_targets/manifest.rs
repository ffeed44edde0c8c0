#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("manifest", onggi_fuzz::seeds::manifest()), |bytes: &[u8]| {
    onggi_fuzz::checks::manifest(bytes);
});
