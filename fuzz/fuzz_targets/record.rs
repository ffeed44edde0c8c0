#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("record", onggi_fuzz::seeds::record()), |bytes: &[u8]| {
    onggi_fuzz::checks::record(bytes);
});
