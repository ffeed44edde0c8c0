#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("notes", onggi_fuzz::seeds::notes()), |bytes: &[u8]| {
    onggi_fuzz::checks::notes(bytes);
});
