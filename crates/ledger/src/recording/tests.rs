//! Records come back as they were written, and a cut file is told from a damaged one.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::framing::Chain;
use super::*;
use crate::Frame;

fn text() -> impl Strategy<Value = String> {
    vec(any::<char>(), 0..6).prop_map(String::from_iter)
}

fn site() -> impl Strategy<Value = Site> {
    let frame = (text(), 0..3u32).prop_map(|(file, line)| Frame {
        function: "f".repeat(line as usize * 100),
        file,
        line,
        module: "m".into(),
    });
    (text(), any::<bool>(), vec(frame, 0..4)).prop_map(|(library, known, frames)| Site {
        library,
        purpose: known.then(|| "work space".into()),
        own: frames.len().checked_sub(1).filter(|_| known),
        frames,
    })
}

/// A card, two sites, and events that name them.
fn records() -> impl Strategy<Value = Vec<Record>> {
    let event = (0..7, any::<[u64; 3]>(), option::of(any::<u64>()), text());
    (site(), site(), vec(event, 0..20)).prop_map(|(first, second, events)| {
        let (card, mut time_ns) = (3, 0);
        let mut records = vec![
            Record::Card {
                card,
                uuid: "GPU-0".into(),
                total_bytes: 1 << 34,
            },
            Record::Site { id: 0, site: first },
            Record::Site {
                id: u32::MAX,
                site: second,
            },
        ];
        for (kind, [address, bytes, stream], driver_bytes, label) in events {
            time_ns += bytes >> 8 >> (address % 56);
            let site = if stream % 2 == 0 { 0 } else { u32::MAX };
            records.push(match kind {
                0 => Record::Allocate {
                    time_ns,
                    card,
                    address,
                    bytes: bytes >> 14,
                    stream,
                    site,
                },
                1 => Record::Free {
                    time_ns,
                    address,
                    stream,
                },
                2 => Record::Failure {
                    time_ns,
                    card,
                    bytes,
                    site,
                },
                3 => Record::Mark { time_ns, label },
                4 => Record::Sample {
                    time_ns,
                    card,
                    held_bytes: bytes,
                    context_bytes: stream,
                    driver_bytes,
                },
                5 => Record::Moves {
                    card,
                    spilled_bytes: bytes,
                    moves: Moves {
                        peak_spilled_bytes: address,
                        shortfall_bytes: stream,
                        ..Moves::default()
                    },
                },
                _ => Record::End { time_ns },
            });
        }
        records
    })
}

/// The file, and where its header and each record end.
fn encode(records: &[Record]) -> (Vec<u8>, Vec<usize>) {
    let mut file = Vec::new();
    let mut encoder = Encoder::new(&Process::default(), "run", 7, &mut file);
    let mut ends = vec![file.len()];
    for record in records {
        encoder.encode(record, &mut file);
        ends.push(file.len());
    }
    (file, ends)
}

fn decode(file: &[u8]) -> Result<Vec<Record>, Error> {
    Reader::new(file)?.collect()
}

/// A file with an empty header and then these bodies, all with sound checks.
fn framed<'b>(bodies: impl IntoIterator<Item = (u8, &'b [u8])>) -> Vec<u8> {
    let mut file = Vec::new();
    let mut chain = Chain::begin(&mut file);
    chain.append(wire::HEADER, &[0; 7], &mut file);
    for (kind, body) in bodies {
        chain.append(kind, body, &mut file);
    }
    file
}

proptest! {
    #[test]
    fn records_come_back(records in records()) {
        prop_assert_eq!(decode(&encode(&records).0).unwrap(), records);
    }

    #[test]
    fn a_cut_file_opens_up_to_its_last_whole_record(
        records in records(), place: prop::sample::Index, zeros: bool,
    ) {
        let (whole, ends) = encode(&records);
        let cut = ends[0] + place.index(whole.len() - ends[0]);
        let mut file = whole[..cut].to_vec();
        file.resize(cut + if zeros { 4096 } else { 0 }, 0);
        // Zeros may happen to be the very bytes that were lost.
        let same = file.iter().zip(&whole).take_while(|(a, b)| a == b).count();
        let count = ends[1..].iter().filter(|&&end| end <= same).count();
        let read = decode(&file).unwrap();
        prop_assert_eq!(&read[..count], &records[..count]);
        prop_assert!(zeros || read.len() == count);
    }

    #[test]
    fn a_flipped_bit_is_damage_and_never_an_early_end(
        records in records(), place: prop::sample::Index, bit in 0..8,
    ) {
        let (mut file, _) = encode(&records);
        let place = 12 + place.index(file.len() - 12);
        file[place] ^= 1u8 << bit;
        let result = decode(&file);
        let found = matches!(result, Err(Error::Damaged { offset, .. }) if offset <= place as u64);
        prop_assert!(found, "{result:?}");
    }

    #[test]
    fn any_bodies_give_records_or_an_error(
        bodies in vec((1..13u8, vec(prop_oneof![0..3u8, any::<u8>()], 0..12)), 0..12),
    ) {
        let file = framed(bodies.iter().map(|(kind, body)| (*kind, &body[..])));
        match decode(&file) {
            Ok(records) => prop_assert!(records.len() <= bodies.len()),
            Err(error) => prop_assert!(matches!(error, Error::Damaged { .. }), "{error}"),
        }
    }
}

#[test]
fn each_kind_has_the_bytes_that_the_manual_specifies() {
    let (time_ns, card, site) = (300, 1, 2);
    let (address, stream, bytes) = (5, u64::MAX, 6);
    let frames = vec![Frame {
        function: "f".into(),
        file: "g".into(),
        line: 9,
        module: "m".into(),
    }];
    let records = [
        Record::Card {
            card,
            uuid: "u".into(),
            total_bytes: 8,
        },
        Record::Site {
            id: site,
            site: Site {
                library: "l".into(),
                purpose: None,
                frames,
                own: Some(0),
            },
        },
        Record::Allocate {
            time_ns,
            card,
            address,
            bytes,
            stream,
            site,
        },
        Record::Free {
            time_ns,
            address: 3,
            stream,
        },
        Record::Failure {
            time_ns,
            card,
            bytes,
            site,
        },
        Record::Mark {
            time_ns,
            label: "x".into(),
        },
        Record::Sample {
            time_ns,
            card,
            held_bytes: 3,
            context_bytes: 4,
            driver_bytes: Some(7),
        },
        Record::End { time_ns },
    ];
    let file = framed([
        (2, &b"\x01\x01u\x08"[..]),
        (3, b"\x01f\x01g\x09\x01m"),
        (4, b"\x02\x01l\x00\x01\x00\x01\x00"),
        (5, &[0xac, 2, 1, 10, 6, 1, 2]),
        (6, &[0, 3, 0]),
        (7, &[0, 1, 6, 2]),
        (8, b"\x00\x01x"),
        (9, &[0, 1, 3, 4, 1, 7]),
        (10, &[0]),
    ]);
    assert_eq!(decode(&file).unwrap(), records);
    let mut written = Vec::new();
    let mut encoder = Encoder::new(&Process::default(), "", 0, &mut written);
    for record in &records {
        encoder.encode(record, &mut written);
    }
    assert_eq!(written, file);
}

#[test]
fn the_header_is_read_alone() {
    let process = Process {
        pid: 41,
        host: "node".into(),
        rank: Some(0),
        command: vec!["python".into(), String::new()],
        pool: "auto".into(),
    };
    let mut file = Vec::new();
    Encoder::new(&process, "r", 9, &mut file);
    for cut in 1..file.len() {
        assert!(matches!(read_header(&file[..cut]), Err(Error::NoHeader)));
    }
    file.extend(b"damage");
    let header = read_header(&file[..]).unwrap();
    assert_eq!(header.process, process);
    assert_eq!((header.run.as_str(), header.began_unix_ns), ("r", 9));
}

#[test]
fn other_files_are_told_apart() {
    assert!(matches!(decode(b""), Err(Error::Empty)));
    assert!(matches!(decode(b"time_us,op"), Err(Error::Foreign)));
    assert!(matches!(
        decode(b"EBBTIDER\x02\0\0\0"),
        Err(Error::Newer(2))
    ));
}

#[test]
fn a_lost_record_is_damage() {
    let (mut file, ends) = encode(&[1, 3, 6].map(|time_ns| Record::End { time_ns }));
    file.drain(ends[1]..ends[2]);
    assert!(matches!(decode(&file), Err(Error::Damaged { .. })));
}

#[test]
fn later_kinds_and_fields_are_skipped() {
    let file = framed([(200, &b"new"[..]), (wire::END, b"\x05new")]);
    assert_eq!(decode(&file).unwrap(), [Record::End { time_ns: 5 }]);
}

#[test]
fn what_is_too_long_is_cut_and_keeps_the_users_line() {
    let frames = (0..3000).map(|line| Frame {
        line,
        ..Frame::default()
    });
    let site = Site {
        library: "€".repeat(2000),
        purpose: None,
        frames: frames.collect(),
        own: Some(2000),
    };
    let records = decode(&encode(&[Record::Site { id: 0, site }]).0).unwrap();
    let [Record::Site { site, .. }] = &records[..] else {
        panic!("{records:?}");
    };
    assert_eq!(site.library, "€".repeat(1365));
    assert_eq!(
        (site.frames.len(), site.place().unwrap().line),
        (1024, 2000)
    );
}

#[test]
fn a_long_command_is_cut() {
    let process = Process {
        command: vec!["a".repeat(9000); 100],
        ..Process::default()
    };
    let mut file = Vec::new();
    Encoder::new(&process, "", 0, &mut file);
    assert_eq!(read_header(&file[..]).unwrap().process.command.len(), 7);
}

#[test]
fn too_many_cards_are_refused() {
    let card = |card| Record::Card {
        card,
        uuid: String::new(),
        total_bytes: 0,
    };
    let (file, _) = encode(&(0..257).map(card).collect::<Vec<_>>());
    assert!(matches!(decode(&file), Err(Error::TooLarge(_))));
}
