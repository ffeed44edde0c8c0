#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("recipe", onggi_fuzz::seeds::recipe()), |bytes: &[u8]| {
    onggi_fuzz::checks::recipe(bytes);
});
