#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("keys", onggi_fuzz::seeds::keys()), |bytes: &[u8]| {
    onggi_fuzz::checks::keys(bytes);
});
