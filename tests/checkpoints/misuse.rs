//! Wrong names, types and folders. Each is an error on all workers, and loses nothing.

use std::fs;

use rankwire::ErrorKind::{self, Checkpoint as Refused};
use rankwire::checkpoint::{self, Checkpoint, Saver};
use rankwire::containers::{Array, Layout};
use serde::{Deserialize, Serialize};

use crate::common::{Outcome, assert_error};
use crate::contents::SMALL;
use crate::{files_in, fresh_folder, on_workers};

#[test]
fn a_save_that_one_worker_spoils_fails_on_all_and_keeps_the_last() {
    let folder = fresh_folder();
    on_workers(3, |w| {
        SMALL.save(w, &folder)?;
        let (cells, ended) =
            (Array::new(w, 9, Layout::Block, |_| 0u8)?, Array::new(w, 9, Layout::Block, |_| 0u8)?);
        ended.into_local(w)?;
        let spoil = |kind, word, spoil: &dyn Fn(&mut Saver<'_>) -> Outcome| {
            let write = |saver: &mut Saver<'_>| if w.id() == 2 { spoil(saver) } else { Ok(()) };
            assert_error(checkpoint::save(w, &folder, write), kind, &[word]);
        };
        spoil(Refused, "not today", &|_| Err("not today".into()));
        spoil(ErrorKind::Mismatch, "worker 0 saves nothing", &|saver| {
            Ok(saver.array("cells", cells)?)
        });
        spoil(ErrorKind::State, "into_inner", &|saver| Ok(saver.array("cells", ended)?));
        spoil(ErrorKind::Usage, "used twice", &|saver| {
            Ok(saver.value("a", &1).and(saver.value("a", &2))?)
        });
        spoil(ErrorKind::Codec, "come back as `None`", &|saver| {
            let _ignored = saver.value("a", &Some(()));
            Ok(())
        });
        if w.id() == 1 {
            ended.set(w, 0, 1);
        }
        spoil(ErrorKind::State, "calls were dropped", &|_| Ok(()));
        SMALL.assert_in(w, &folder, 3)
    });
    assert_eq!(files_in(&folder).len(), 5);
}

#[test]
fn a_wrong_name_or_type_says_what_was_saved() {
    let folder = fresh_folder();
    on_workers(2, |w| Ok(SMALL.save(w, &folder)?));
    on_workers(3, |w| {
        let (saved, name) = (Checkpoint::open(w, &folder)?.unwrap(), folder.to_str().unwrap());
        assert_error(
            saved.array::<f64>(w, "nmbers"),
            Refused,
            &[name, "no array \"nmbers\"", "\"numbers\" of 7"],
        );
        assert_error(saved.array::<f64>(w, "map"), Refused, &["no array \"map\""]);
        assert_error(saved.map::<u8, u8>(w, "numbers"), Refused, &["no map or set \"numbers\""]);
        assert_error(
            saved.array::<u64>(w, "numbers"),
            Refused,
            &[name, "as u64", "of the type f64"],
        );
        assert_error(
            saved.array::<u64>(w, "cyclic items"),
            Refused,
            &[name, "as u64", "the type that saved it"],
        );
        assert_error(saved.map::<u8, u8>(w, "map"), Refused, &[name, "the type that saved it"]);
        assert_error(
            saved.set::<(String, u32)>(w, "map"),
            Refused,
            &[name, "the type that saved it"],
        );
        let short = Array::new(w, 6, Layout::Block, |_| 0.0f64)?;
        assert_error(saved.fill_array(w, "numbers", short), Refused, &["of 7 cells", "of 6 cells"]);
        assert_error(
            saved.value::<u8>("contents", 1),
            Refused,
            &["no value \"contents\" of worker 1", "own items"],
        );
        if w.id() == 1 {
            w.send(0, |_, _| (), serde_json::json!(1));
        }
        assert_error(
            saved.fill_array(w, "numbers", short),
            ErrorKind::Codec,
            &["calls were dropped"],
        );
        assert_error(saved.value::<u8>("contents", 2), Refused, &["2 workers saved it"]);
        assert_error(saved.value::<u8>("contents", 0), Refused, &[name, "as u8"]);
        assert_error(saved.value::<Vec<u16>>("own numbers", 1), Refused, &["of the type i16"]);
        SMALL.assert_in(w, &folder, 2)
    });
}

#[test]
fn a_later_build_may_reorder_widen_and_add_fields() {
    #[derive(Serialize)]
    struct Old {
        step: u16,
        dropped: bool,
        name: &'static str,
    }
    #[derive(Debug, PartialEq, Deserialize)]
    struct New {
        name: String,
        #[serde(default)]
        added: u8,
        step: u64,
    }
    let folder = fresh_folder();
    on_workers(1, |w| {
        checkpoint::save(w, &folder, |saver| {
            Ok(saver.value("it", &Old { step: 7, dropped: true, name: "a" })?)
        })?;
        let new: New = Checkpoint::open(w, &folder)?.unwrap().value("it", 0)?;
        assert_eq!(new, New { name: "a".into(), added: 0, step: 7 });
        Ok(())
    });
}

#[test]
fn a_folder_that_cannot_serve_is_named() {
    let root = fresh_folder();
    let (folder, file) = (root.join("a b/ü"), root.join("file"));
    on_workers(2, |w| {
        assert!(Checkpoint::open(w, &folder)?.is_none());
        Ok(SMALL.save(w, &folder)?)
    });
    fs::write(&file, "").unwrap();
    on_workers(2, |w| {
        assert_error(
            SMALL.save(w, &file),
            Refused,
            &["cannot create the folder", file.to_str().unwrap()],
        );
        assert_error(
            Checkpoint::open(w, &file),
            Refused,
            &["Not a directory", file.to_str().unwrap()],
        );
        // That is how a folder looks that only worker 0's host has.
        let local = if w.id() == 0 { &folder } else { &root };
        assert_error(SMALL.save(w, local), Refused, &["worker 1", "All hosts must share"]);
        assert_error(Checkpoint::open(w, local), Refused, &["All hosts must share"]);
        SMALL.assert_in(w, &folder, 2)
    });
}

#[test]
fn a_second_job_cannot_save_meanwhile() {
    let folder = fresh_folder();
    on_workers(1, |w| {
        checkpoint::save(w, &folder, |saver| {
            let second = w.offload(|| on_workers(1, |w| Ok(SMALL.save(w, &folder))).remove(0))?;
            assert_error(second, Refused, &["another job is saving"]);
            Ok(saver.value("first", &true)?)
        })?;
        assert!(Checkpoint::open(w, &folder)?.unwrap().value::<bool>("first", 0)?);
        Ok(())
    });
}
