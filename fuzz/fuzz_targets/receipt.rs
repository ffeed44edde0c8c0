#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("receipt", onggi_fuzz::seeds::receipt()), |bytes: &[u8]| {
    onggi_fuzz::checks::receipt(bytes);
});
