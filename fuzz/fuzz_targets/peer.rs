#![no_main]

libfuzzer_sys::fuzz_target!(init: onggi_fuzz::sow("peer", onggi_fuzz::seeds::peer()), |bytes: &[u8]| {
    onggi_fuzz::checks::peer(bytes);
});
