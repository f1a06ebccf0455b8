//! What other programs and bad memory do to the files.

use std::os::unix::fs::FileExt;

use super::*;
use crate::model::ErrorKind;

type Harm = fn(&Site, &str);

const HARMS: [(&str, Harm); 9] = [
    ("is empty", |site, name| site.file(name).set_len(0).unwrap()),
    ("is truncated", |site, name| site.file(name).set_len(30).unwrap()),
    ("is truncated", |site, name| site.file(name).set_len(120).unwrap()),
    ("is missing", |site, name| fs::remove_file(site.path(name)).unwrap()),
    ("is missing", |site, name| fs::rename(site.path(name), site.path(&format!("moved-{name}"))).unwrap()),
    ("has a damaged header", |site, name| site.flip(name, 20, 4)),
    ("is not a cgpin state file", |site, name| fs::write(site.path(name), [b'{'; 5000]).unwrap()),
    ("is not a cgpin state file", |site, name| {
        fs::write(site.path("other"), "{}").unwrap();
        fs::rename(site.path("other"), site.path(name)).unwrap();
    }),
    ("is not a cgpin state file", |site, name| {
        let (file, size) = (site.file(name), site.file(name).metadata().unwrap().len());
        file.set_len(0).and_then(|()| file.set_len(size)).unwrap();
    }),
];

#[test]
fn no_flipped_byte_loses_anything() {
    let used = Site::filled().0.used_bytes().len();
    for (name, mask) in COPIES.into_iter().flat_map(|name| [(name, 0x01), (name, 0xff)]) {
        for offset in 0..used + 20 {
            let (site, state) = Site::filled();
            site.flip(name, offset, mask);
            let reported = inspect(&site.path("state")).unwrap().copies.iter().any(|it| it.damage.is_some());
            let (view, news) = site.load();
            assert_eq!((&view, news.blank), (&state, false), "{name} at {offset}");
            // A generation one lower in the newest slot is what a kill leaves, and is mended in silence.
            if (offset, mask) != (HEADER_BYTES - 8, 0x01) {
                assert_eq!([reported, !news.warnings.is_empty()], [offset < used; 2], "{name} at {offset}");
            }
            site.assert_sound(&state);
        }
    }
}

#[test]
fn no_byte_flipped_under_a_live_store_loses_anything() {
    let used = Site::filled().0.used_bytes().len();
    for (name, offset) in COPIES.into_iter().flat_map(|name| (0..used + 30).map(move |at| (name, at))) {
        let (site, mut state) = Site::filled();
        let mut handle = site.open();
        handle.call(&[]);
        site.open().call(&[put("w/other", "unseen")]);
        site.flip(name, offset, 0x10);
        handle.lock();
        handle.store.reserve(300 << 10).unwrap();
        handle.commit(&[put("w/c", "third")]);
        apply(&mut state, &[put("w/other", "unseen"), put("w/c", "third")]);
        assert_eq!(handle.view, state, "{name} at {offset}");
        site.assert_sound(&state);
        assert!(site.path(&format!("{name}.damaged.1")).exists(), "{name} at {offset}");
    }
}

#[test]
fn a_lone_copy_survives_a_flip_in_either_slot() {
    for offset in HEADER_BYTES - 32..HEADER_BYTES {
        let (site, state) = Site::filled();
        fs::remove_file(site.path("state.copy")).unwrap();
        site.flip("state", offset, 0x40);
        assert_eq!(site.load().0, state, "{offset}");
    }
}

#[test]
fn harm_to_one_copy_is_mended_from_the_other() {
    for ((complaint, harm), name) in HARMS.into_iter().flat_map(|harm| COPIES.map(|name| (harm, name))) {
        for live in [false, true] {
            let (site, state) = Site::filled();
            let mut handle = site.open();
            if live {
                handle.call(&[]);
            }
            harm(&site, name);
            let news = handle.call(&[]);
            assert_eq!((&handle.view, news.blank, news.warnings.len()), (&state, false, 1));
            assert!(news.warnings[0].contains(&format!("{name}\" {complaint}")), "{news:?}");
            assert_eq!(site.path(&format!("{name}.damaged.1")).exists(), complaint != "is missing");
            site.assert_sound(&state);
        }
    }
}

#[test]
fn harm_in_the_middle_of_a_call_loses_nothing() {
    for ((_, harm), name) in HARMS.into_iter().flat_map(|harm| COPIES.map(|name| (harm, name))) {
        let (site, _) = Site::filled();
        let mut handle = site.open();
        handle.lock();
        harm(&site, name);
        handle.commit(&[put("w/c", [3; 9000])]);
        handle.store.unlock();
        assert_eq!(site.load().0, handle.view);
    }
}

#[test]
fn harm_to_both_copies_is_blank_until_a_commit() {
    for (_, harm) in HARMS {
        let (site, _) = Site::filled();
        let mut handle = site.open();
        handle.call(&[]);
        COPIES.iter().for_each(|name| harm(&site, name));
        let news = handle.call(&[]);
        assert!(news.blank && news.reset && handle.view.is_empty());
        assert!(news.warnings[0].contains("starts blank"), "{news:?}");
        assert!(handle.call(&[]).blank && site.load().1.blank);
        handle.call(&[put("context", "anew")]);
        assert!(!handle.call(&[]).blank && !site.load().1.blank);
    }
}

#[test]
fn a_commit_fails_if_both_copies_were_emptied_during_the_call() {
    let (site, _) = Site::filled();
    let mut handle = site.open();
    handle.lock();
    COPIES.iter().for_each(|name| site.file(name).set_len(0).unwrap());
    assert_eq!(handle.store.commit(&[put("w/c", "x")]).unwrap_err().kind(), ErrorKind::State);
    handle.store.unlock();
    assert!(handle.lock().blank);
}

#[test]
fn a_daemon_restores_a_deleted_directory() {
    let (site, state) = Site::filled();
    let mut daemon = site.daemon();
    daemon.call(&[]);
    fs::remove_dir_all(site.path("")).unwrap();
    let news = daemon.call(&[]);
    assert_eq!((&daemon.view, news.blank, news.warnings.is_empty()), (&state, false, false));
    site.assert_sound(&state);
    assert_eq!(site.try_open(Owner::Embedded).unwrap_err().kind(), ErrorKind::DaemonRunning);
}

#[test]
fn an_old_backup_of_one_copy_does_not_win() {
    for (name, commits) in COPIES.into_iter().flat_map(|name| [(name, 1), (name, 2)]) {
        let (site, _) = Site::filled();
        let backup = fs::read(site.path(name)).unwrap();
        let mut handle = site.open();
        (0..commits).for_each(|number| drop(handle.call(&[put("w/c", [number])])));
        let state = handle.view.clone();
        fs::write(site.path(name), backup).unwrap();
        handle.call(&[]);
        assert_eq!(handle.view, state);
        site.assert_sound(&state);
    }
}

#[test]
fn only_the_latest_damaged_files_are_kept() {
    let (site, _) = Site::filled();
    for round in 0..6 {
        fs::write(site.path("state"), [round]).unwrap();
        site.load();
    }
    let kept = site.names().into_iter().filter(|name| name.contains("damaged"));
    assert_eq!(kept.map(|name| fs::read(site.path(&name)).unwrap()).collect::<Vec<_>>(), [[5], [4], [3]]);
}

#[test]
fn a_previous_boot_starts_empty() {
    let (site, _) = Site::filled();
    let news = Store::open(&site.path("state"), Owner::Embedded, [7; 16]).unwrap().lock(None).unwrap();
    assert!(news.blank && news.entries.is_empty() && news.warnings.is_empty(), "{news:?}");
    assert_eq!(inspect(&site.path("state")).unwrap().copies.map(|copy| copy.boot_id), [Some([7; 16]); 2]);
    assert_eq!(site.names(), ["state", "state.copy", "state.lock"]);
}

#[test]
fn a_newer_format_is_refused_and_untouched() {
    for name in COPIES {
        let (site, _) = Site::filled();
        let prefix = b"cgpin\0st\x02\0\0\0";
        site.file(name)
            .write_all_at(&[prefix, &crc32fast::hash(prefix).to_le_bytes()[..]].concat(), 0)
            .unwrap();
        let contents =
            || site.names().iter().map(|name| fs::read(site.path(name)).unwrap()).collect::<Vec<_>>();
        let before = contents();
        // The second store shows that the first, having failed, holds no lock.
        let mut handles = [site.open(), site.open()];
        for handle in &mut handles {
            let error = handle.store.lock(Some(std::time::Instant::now())).unwrap_err();
            assert!(
                error.kind() == ErrorKind::State && error.message().contains("format version 2"),
                "{error}"
            );
        }
        assert!(inspect(&site.path("state")).unwrap_err().message().contains("format version 2"));
        assert!(contents() == before);
    }
}

#[test]
fn inspecting_reports_each_copy_and_changes_nothing() {
    let (site, state) = Site::filled();
    let mut holder = site.open();
    holder.lock();
    site.flip("state", HEADER_BYTES + 5, 1);
    let found = inspect(&site.path("state")).unwrap();
    assert_eq!(found.copies[0].damage.as_deref(), Some("has a damaged record at byte 80"));
    assert_eq!(found.copies.each_ref().map(|copy| copy.generation), [None, Some(3)]);
    assert!(found.copies.iter().all(|copy| copy.version == Some(1) && copy.boot_id == Some(BOOT)));
    assert_eq!((found.source, found.entries.len()), (Some(1), state.len()));
    assert_eq!(inspect(&site.path("state")).unwrap(), found);
    assert_eq!(inspect(&site.path("none")).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(site.names(), ["state", "state.copy", "state.lock"]);
}

#[test]
fn nonsense_with_a_good_checksum_is_damage() {
    let (site, state) = Site::filled();
    let used = site.used_bytes();
    // The last record has 16 bytes of framing, and entries of 12 and 15.
    let (start, checksum_at) = (used.len() - 43, used.len() - 4);
    for offset in start..start + 18 {
        let mut record = used[start..checksum_at].to_vec();
        record[offset - start] ^= 0x80;
        record.extend(crc32fast::hash(&record).to_le_bytes());
        let (site, _) = Site::filled();
        site.file("state").write_all_at(&record, start as u64).unwrap();
        let (view, news) = site.load();
        assert_eq!(view, state);
        assert!(news.warnings[0].contains(&format!("damaged record at byte {start}")), "{news:?}");
    }
}
