//! The request parser takes anything, and reads what earlier and later releases write.

use ebbtide_control::protocol::{MAX_REQUEST_BYTES, Reason, Refusal, Request};
use ebbtide_ledger::account::Detail;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

fn requests() -> impl Strategy<Value = Request> {
    let uuid = || prop::collection::vec(any::<char>(), 0..24).prop_map(String::from_iter);
    let details = select(vec![Detail::Totals, Detail::Sites, Detail::Holders]);
    let trim = |(uuid, caches, timeout_ms)| Request::Trim {
        uuid,
        caches,
        timeout_ms,
    };
    let make_way = |(uuid, bytes, even_if_busy)| Request::MakeWay {
        uuid,
        bytes,
        even_if_busy,
    };
    prop_oneof![
        (prop::option::of(uuid()), any::<u64>(), any::<bool>()).prop_map(make_way),
        details.prop_map(|detail| Request::Account { detail }),
        uuid().prop_map(|uuid| Request::Offer { uuid }),
        (prop::option::of(uuid()), any::<bool>(), any::<u32>()).prop_map(trim),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_request_is_one_line_that_reads_back(request in requests()) {
        let line = request.to_line();
        prop_assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
        prop_assert_eq!(Request::from_line(&line), Ok(request));
    }

    #[test]
    fn any_bytes_are_refused(line in prop::collection::vec(any::<u8>(), 0..2 * MAX_REQUEST_BYTES)) {
        prop_assert!(Request::from_line(&line).is_err());
    }

    #[test]
    fn a_request_cut_short_is_refused(request in requests(), end: Index) {
        let line = request.to_line();
        prop_assert!(Request::from_line(&line[..end.index(line.len() - 1)]).is_err());
    }

    #[test]
    fn a_damaged_request_is_a_request_or_a_short_refusal(
        request in requests(),
        damage in prop::collection::vec(any::<(Index, u8)>(), 1..4),
    ) {
        let mut line = request.to_line();
        for (place, byte) in damage {
            *place.get_mut(&mut line) = byte;
        }
        match Request::from_line(&line) {
            Ok(read) => prop_assert_eq!(Request::from_line(&read.to_line()), Ok(read)),
            Err(refusal) => prop_assert!(refusal.message.len() < MAX_REQUEST_BYTES),
        }
    }
}

/// Processes of the first release send these, so they must be read for good.
#[test]
fn the_first_versions_requests_stand() {
    for line in [
        r#"{"version":1,"ask":"account","detail":"totals"}"#,
        r#"{"version":1,"ask":"offer","uuid":"GPU-1"}"#,
        r#"{"version":1,"ask":"trim","uuid":null,"caches":true,"patience_ms":3000}"#,
    ] {
        let request = Request::from_line(line.as_bytes()).unwrap();
        assert_eq!(request.to_line(), format!("{line}\n").as_bytes());
        let extended = line.replace('}', r#","later":{"keys":[1]}}"#);
        assert_eq!(Request::from_line(extended.as_bytes()), Ok(request));
    }
}

#[test]
fn a_later_releases_reason_is_still_a_refusal() {
    let refusal: Refusal = serde_json::from_str(r#"{"reason":"moody","message":"no"}"#).unwrap();
    assert_eq!(refusal, Refusal::new(Reason::Unable, "no"));
}
