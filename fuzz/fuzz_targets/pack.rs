#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("pack", onggi_fuzz::seeds::pack()), |bytes: &[u8]| {
    onggi_fuzz::checks::pack(bytes);
});
