#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("index", onggi_fuzz::seeds::index()), |bytes: &[u8]| {
    onggi_fuzz::checks::index(bytes);
});
