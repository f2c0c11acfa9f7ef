//! Damaged and foreign files. Each must be an error that names it.

use std::fs;
use std::path::{Path, PathBuf};

use rankwire::checkpoint::Checkpoint;
use rankwire::{ErrorKind, Worker};
use serde_json::{Value, json};

use crate::allocator::LARGEST;
use crate::common::assert_error;
use crate::contents::{Contents, SMALL};
use crate::{files_in, fresh_folder, on_workers};

/// Saves on two workers, and returns the folder with its manifest and its two parts.
fn saved(folder: PathBuf, contents: Contents) -> (PathBuf, [PathBuf; 3]) {
    on_workers(2, |w| Ok(contents.save(w, &folder)?));
    let [_lock, manifest, first, second] = files_in(&folder).try_into().unwrap();
    (folder, [manifest, first, second])
}

/// Collective. Has worker 0 change a file, expects an error with its name and `word`, and mends the file.
#[track_caller]
fn assert_refused(
    w: &Worker,
    folder: &Path,
    file: &Path,
    word: &str,
    change: impl FnOnce(Vec<u8>) -> Vec<u8>,
) {
    let original = (w.id() == 0).then(|| fs::read(file).unwrap());
    if let Some(bytes) = &original {
        overwrite(file, &change(bytes.clone()));
    }
    w.barrier().unwrap();
    LARGEST.set(0);
    let (loaded, largest) = (Contents::load(w, folder), LARGEST.get());
    assert_error(loaded, ErrorKind::Checkpoint, &[file.to_str().unwrap(), word]);
    assert!(largest < 2 << 20, "an allocation of {largest} bytes");
    w.barrier().unwrap();
    original.iter().for_each(|bytes| overwrite(file, bytes));
}

/// As `fs::write`, which on ext4 waits for the disk each time that it empties a file.
fn overwrite(file: &Path, bytes: &[u8]) {
    let mut file = fs::File::options().write(true).open(file).unwrap();
    std::io::Write::write_all(&mut file, bytes).unwrap();
    file.set_len(bytes.len() as u64).unwrap();
}

#[test]
fn any_changed_byte_and_any_other_length_of_any_file_is_found() {
    let (folder, files) = saved(fresh_folder(), SMALL);
    for file in &files {
        let len = fs::metadata(file).unwrap().len() as usize;
        // A failed load leaves its states behind, so each job makes only some.
        for positions in Vec::from_iter(0..len).chunks(500) {
            on_workers(1, |w| {
                for &at in positions {
                    assert_refused(w, &folder, file, "damaged", |mut bytes| {
                        bytes[at] ^= 1 << (at % 8);
                        bytes
                    });
                    assert_refused(w, &folder, file, "damaged", |bytes| bytes[..at].to_vec());
                }
                Ok(())
            });
        }
    }
    on_workers(3, |w| {
        for file in &files {
            assert_refused(w, &folder, file, "damaged", |bytes| [&bytes[..], b"\n"].concat());
            assert_refused(w, &folder, file, "damaged", |bytes| {
                [&bytes[..20], &bytes[21..]].concat()
            });
            assert_refused(w, &folder, file, "damaged", |bytes| {
                [&bytes[..20], &bytes[19..]].concat()
            });
            assert_refused(w, &folder, file, "damaged", |bytes| vec![0; bytes.len()]);
        }
        assert_refused(w, &folder, &files[2], "fail their checksum", |mut bytes| {
            bytes[12] ^= 1;
            bytes
        });
        SMALL.assert_in(w, &folder, 2)
    });
}

#[test]
fn damage_in_a_later_chunk_is_found_and_a_damaged_length_takes_no_memory() {
    let (folder, [.., part]) = saved(fresh_folder(), Contents { items: 40, text: 40_000, ..SMALL });
    on_workers(1, |w| {
        // These lie in the last chunk of the last value, and in the length of the table.
        for (from_end, word) in [(20_000, "fail their checksum"), (14, "its end has been changed")]
        {
            assert_refused(w, &folder, &part, word, |mut bytes| {
                let at = bytes.len() - from_end;
                bytes[at] ^= 0x30;
                bytes
            });
        }
        Ok(())
    });
}

#[test]
fn a_foreign_or_missing_file_is_named() {
    let root = fresh_folder();
    let (folder, [manifest, first, second]) = saved(root.join("ours"), SMALL);
    let (_, [other_manifest, other_first, _]) = saved(root.join("other"), SMALL);
    let [of_manifest, of_first, of_second, of_other] =
        [&manifest, &first, &second, &other_first].map(|file| fs::read(file).unwrap());
    on_workers(3, |w| {
        let refused =
            |file, word, bytes: &[u8]| assert_refused(w, &folder, file, word, |_| bytes.to_vec());
        refused(
            &manifest,
            "is not the manifest",
            b"name,value\n1,2\nand some more lines of text\n",
        );
        refused(&manifest, "is not the manifest", &of_first);
        refused(&first, "is not a part", &of_manifest);
        refused(&first, "worker 1 in this save", &of_second);
        refused(&first, "worker 0 in another save", &of_other);
        for (file, bytes) in [(&manifest, &of_manifest), (&second, &of_second)] {
            refused(file, "format version 2", &[&bytes[..8], &[2], &bytes[9..]].concat());
        }
        Ok(())
    });

    let assert_names = |file: &Path, word: &str| {
        let outcomes = on_workers(2, |w| Ok(Checkpoint::open(w, &folder)));
        outcomes.into_iter().for_each(|it| {
            assert_error(it, ErrorKind::Checkpoint, &[file.to_str().unwrap(), word])
        });
    };
    fs::remove_file(&second).unwrap();
    assert_names(&second, "All hosts must share");
    crate::common::shell(&format!("mkfifo '{}'", second.display()));
    assert_names(&second, "it has only 0 bytes");
    fs::copy(other_manifest, &manifest).unwrap();
    assert_names(
        &folder.join(other_first.strip_prefix(root.join("other")).unwrap()),
        "No such file",
    );
    fs::remove_file(&manifest).unwrap();
    fs::create_dir(&manifest).unwrap();
    assert_names(&manifest, "Is a directory");
}

/// Changes a file's table, and gives it the right checksums.
fn with_table(bytes: &[u8], change: impl FnOnce(&mut Value)) -> Vec<u8> {
    let (rest, trailer) = bytes.split_at(bytes.len() - 16);
    let (data, table) =
        rest.split_at(rest.len() - u64::from_le_bytes(trailer[..8].try_into().unwrap()) as usize);
    let mut table = rmp_serde::from_slice(table).unwrap();
    change(&mut table);
    let table = rmp_serde::to_vec(&table).unwrap();
    let trailer =
        [&(table.len() as u64).to_le_bytes()[..], &crc32fast::hash(&table).to_le_bytes()].concat();
    [data, &table, &trailer, &crc32fast::hash(&trailer).to_le_bytes()].concat()
}

#[test]
fn a_table_that_lies_under_right_checksums_takes_no_memory() {
    let (folder, [manifest, first, _]) = saved(fresh_folder(), SMALL);
    let lies = [
        (&manifest, "/workers", json!(0)),
        (&manifest, "/containers/0/content/array/len", json!(u64::MAX)),
        (&manifest, "/containers/0/content", json!("value")),
        (&manifest, "/id", json!("text")),
        (&first, "/sections/0/entry/content/array/len", json!(1u64 << 40)),
        (&first, "/sections/0/chunks/0/bytes", json!(u64::MAX)),
        (&first, "/sections/0/chunks/0/items", json!(1u64 << 61)),
        (&first, "/sections/1/entry/name", json!("counts")),
        (&first, "/sections/7/chunks/0/items", json!(1u64 << 40)),
        (&first, "/sections", json!([])),
    ];
    on_workers(2, |w| {
        for (file, pointer, value) in &lies {
            let lie = |table: &mut Value| *table.pointer_mut(pointer).unwrap() = value.clone();
            assert_refused(w, &folder, file, "damaged", |bytes| with_table(&bytes, lie));
        }
        Ok(())
    });

    // Nothing in the manifest itself is wrong here, so the error names a part.
    let original = fs::read(&manifest).unwrap();
    for (pointer, value) in
        [("/workers", u32::MAX.into()), ("/containers/0/content/array/len", 1u64 << 40)]
    {
        fs::write(
            &manifest,
            with_table(&original, |table| *table.pointer_mut(pointer).unwrap() = value.into()),
        )
        .unwrap();
        let opened = on_workers(1, |w| Ok(Checkpoint::open(w, &folder))).remove(0);
        assert_error(
            opened,
            ErrorKind::Checkpoint,
            &[first.to_str().unwrap(), "does not fit the manifest"],
        );
    }
}

#[test]
fn a_save_replaces_a_damaged_checkpoint_and_leaves_other_files_alone() {
    let (folder, [manifest, ..]) = saved(fresh_folder(), SMALL);
    let others = ["notes.txt", "rankwire-parts-1/kept", "rankwire-parts-mine/kept"]
        .map(|name| folder.join(name));
    for file in others.iter().chain([&manifest]) {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, "mine").unwrap();
    }
    on_workers(1, |w| {
        SMALL.save(w, &folder)?;
        SMALL.assert_in(w, &folder, 1)
    });
    assert!(others.iter().all(|file| file.exists()));
    assert_eq!(files_in(&folder).len(), others.len() + 3);
}

#[test]
fn a_value_that_is_nested_without_end_does_not_overflow_the_stack() {
    #[derive(serde::Deserialize)]
    enum Endless {
        N(#[expect(dead_code)] Box<Endless>),
    }
    let folder = fresh_folder();
    // Each three bytes are a map with the one key "N". They are saved as numbers, and then relabelled.
    let levels = b"\x81\xa1N".repeat(1 << 20);
    on_workers(1, |w| {
        Ok(rankwire::checkpoint::save(w, &folder, |saver| Ok(saver.value("it", &levels)?))?)
    });
    let part = files_in(&folder).pop().unwrap();
    let relabel = |table: &mut Value| table["sections"][0]["entry"]["numbers"] = Value::Null;
    fs::write(&part, with_table(&fs::read(&part).unwrap(), relabel)).unwrap();
    let loaded =
        on_workers(1, |w| Ok(Checkpoint::open(w, &folder)?.unwrap().value::<Endless>("it", 0)))
            .remove(0);
    assert_error(loaded, ErrorKind::Checkpoint, &[part.to_str().unwrap(), "nested too deeply"]);
}
