#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("frame", onggi_fuzz::seeds::frame()), |bytes: &[u8]| {
    onggi_fuzz::checks::frame(bytes);
});
