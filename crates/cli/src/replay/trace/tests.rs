//! Traces as people save them, and what is said of those that are wrong.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const HEADER: &str = "time_us,op,id,bytes,stream\n";
const PLAIN: &str =
    "time_us,op,id,bytes,stream\n0,alloc,7,4096,9\n1,alloc,8,0,2\n2,free,7,4096,2\n";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn calls(file: &[u8]) -> Vec<(Op, u32, u16)> {
    let trace = Trace::read(file).unwrap_or_else(|error| panic!("{error}"));
    let rows = trace.rows.iter();
    rows.map(|row| (row.op, row.slot, row.stream)).collect()
}

fn message(file: impl AsRef<[u8]>) -> String {
    Trace::read(file.as_ref()).unwrap_err().to_string()
}

#[test]
fn a_trace_reads_the_same_however_it_was_saved() {
    let utf16 = |order: fn(u16) -> [u8; 2]| -> Vec<u8> {
        let units = [0xfeff].into_iter().chain(PLAIN.encode_utf16());
        units.flat_map(order).collect()
    };
    let (first_member, second_member) = PLAIN.as_bytes().split_at(30);
    let texts = [
        PLAIN.to_owned(),
        PLAIN.trim_end().to_owned(),
        PLAIN.to_uppercase(),
        PLAIN.replace('\n', "\r\n"),
        PLAIN.replace('\n', "\r"),
        PLAIN.replace('\n', "\n\n , ,,,\n# a note\n"),
        PLAIN.replace('\n', ",\"one, more\"\n"),
        PLAIN.replace(',', ";"),
        PLAIN.replace(',', "\t"),
        PLAIN.replace(',', " , "),
        PLAIN.replace("4096", "\"4096.0\""),
        PLAIN.replace("4096", "0x1000"),
        PLAIN.replace("time_us", "Time (us)"),
        PLAIN.replace("free,7,4096", "free,7,"),
        format!("\u{feff}{PLAIN}"),
        format!("Run 3; \"bytes, by stream\n\n{PLAIN}"),
        "n,stream,bytes,id,op,time_us\n#1,9,4096,7,alloc,0\n#2,2,0,8,alloc,.5\n#3,2,0,7,free,2"
            .into(),
    ];
    let binaries = [
        utf16(u16::to_le_bytes),
        gzip(&utf16(u16::to_be_bytes)),
        [gzip(first_member), gzip(second_member)].concat(),
        [b"Latin-1 caf\xe9\n", PLAIN.as_bytes()].concat(),
    ];
    let expected = [
        (Op::Alloc { bytes: 4096 }, 0, 0),
        (Op::Alloc { bytes: 0 }, 1, 1),
        (Op::Free, 0, 1),
    ];
    for file in texts.map(String::into_bytes).into_iter().chain(binaries) {
        assert_eq!(calls(&file), expected, "{}", file.escape_ascii());
    }
}

#[test]
fn a_bad_row_is_named_with_its_line_and_value() {
    for (row, problem) in [
        ("3,realloc,1,8,0", r#"op "realloc" is neither"#),
        ("3,\x1b[2J,1,8,0", r#"op "\u{1b}[2J" is neither"#),
        ("3,free,7,8,0", "double free of id 7, which row 7 freed"),
        ("3,free,5,8,0", "free of id 5, which was never allocated"),
        ("3,alloc,8,8,0", "still live from row 5"),
        ("3,alloc,1,-8,0", r#"bytes "-8" is not a whole number"#),
        ("3,alloc,1,,0", r#"bytes "" is not a whole number"#),
        ("3,alloc,1,1.000,0", r#"bytes "1.000" is not"#),
        ("3,alloc,1,1.5E+09,0", r#"bytes "1.5E+09" is not"#),
        ("3,alloc,1,18446744073709551615,0", "615\" is too large"),
        ("3,alloc,1,18446744073709551616,0", "616\" is too large"),
        ("3,alloc,one,8,0", r#"id "one" is not"#),
        ("3,alloc,1,8,main", r#"stream "main" is not"#),
        ("#N/A,alloc,1,8,0", r##"time_us "#N/A" is not"##),
        ("NaN,alloc,1,8,0", r#"time_us "NaN" is not"#),
        ("3,alloc,1,1,024,0", r#""3,alloc,1,1,024,0" has 6"#),
        ("3,alloc,1", r#""3,alloc,1" has 3"#),
    ] {
        for end in ["\n", "\r\n", "\r"] {
            let message = message(PLAIN.replace('\n', &end.repeat(2)) + row);
            assert!(message.starts_with("row 9 (line 9 "), "{message}");
            assert!(message.contains(problem), "{message}");
        }
    }
}

#[test]
fn a_file_that_is_no_trace_says_what_it_is() {
    for (file, problem) in [
        ("", "it is empty"),
        ("\n \n", "it is empty"),
        (&("\n".repeat(100) + PLAIN), "among the first 100"),
        (HEADER, "no rows"),
        ("0,alloc,0,4,0\n", "it lacks time_us, op, id, bytes, stream"),
        ("A title\ntime_us;op;id;size;stream\n", "it lacks bytes"),
        ("time_us,op,id,bytes,stream,ID\n", "id twice"),
        ("PK\x03\x04", "a workbook"),
    ] {
        assert!(message(file).contains(problem), "{}", message(file));
    }
}

#[test]
fn gzip_that_is_cut_anywhere_is_refused() {
    let whole = gzip(PLAIN.as_bytes());
    for length in 2..whole.len() {
        let message = message(&whole[..length]);
        assert!(message.contains("cut short"), "{length}: {message}");
    }
}

#[test]
fn endless_input_is_refused_at_a_limit() {
    let endless_line = HEADER.as_bytes().chain(std::io::repeat(b'9'));
    let error = Trace::read(endless_line).unwrap_err().to_string();
    assert!(error.starts_with("row 2 ") && error.contains("64.0 KiB"));

    let rows = (0..=MAX_STREAMS).map(|n| format!("0,alloc,{n},1,{n}\n"));
    let error = message(HEADER.to_owned() + &rows.collect::<String>());
    assert!(error.starts_with("row 4098 ") && error.contains("4096 streams"));
}

#[test]
fn the_longest_line_may_be_all_cells_or_all_one_cell() {
    for filler in [",", " "] {
        let line = filler.repeat(crate::replay::lines::MAX_LINE_BYTES);
        let file = format!("{line}\n{PLAIN}{line}");
        assert_eq!(calls(file.as_bytes()), calls(PLAIN.as_bytes()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn slots_pair_each_free_with_its_allocation(ids in vec(0..12u64, 1..80)) {
        let (mut file, mut live) = (HEADER.to_owned(), std::collections::HashSet::new());
        let mut most_live = 0;
        for &id in &ids {
            let op = if live.remove(&id) { "free" } else { live.insert(id); "alloc" };
            most_live = most_live.max(live.len());
            file += &format!("0,{op},{id},{id},{}\n", id % 3);
        }
        let trace = Trace::read(file.as_bytes()).unwrap();
        prop_assert_eq!((trace.rows.len(), trace.slots), (ids.len(), most_live));
        let mut slots = vec![None; trace.slots];
        for (row, id) in trace.rows.iter().zip(ids) {
            let slot = &mut slots[row.slot as usize];
            match row.op {
                Op::Alloc { bytes } => prop_assert_eq!(slot.replace(bytes), None),
                Op::Free => prop_assert_eq!(slot.take(), Some(id)),
            }
        }
    }

    #[test]
    fn damage_gives_a_trace_or_one_printable_line(
        damage in vec((any::<prop::sample::Index>(), any::<u8>()), 1..5),
        compressed: bool,
    ) {
        let mut file = if compressed { gzip(PLAIN.as_bytes()) } else { PLAIN.into() };
        for (place, byte) in damage {
            *place.get_mut(&mut file) = byte;
        }
        match Trace::read(file.as_slice()) {
            Ok(trace) => prop_assert!(trace.rows.iter().all(|it| (it.slot as usize) < trace.slots)),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
        }
    }
}
