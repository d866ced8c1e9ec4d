//! Downloads from a mock hub.

mod mock;
mod naming;

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use self::mock::{Behaviour, FILES, Mock, hash};
use super::proxy::Proxies;
use super::{Id, Need, NoCompanion, fetch};

const GGUF: &str = "m-F16.gguf";

fn normal() -> Behaviour {
    Behaviour::default()
}

fn refusing(status: u16, text: &'static str) -> Behaviour {
    Behaviour { refuses: Some((status, text)), ..normal() }
}

fn at(commit: &'static str) -> Behaviour {
    Behaviour { commit: Some(commit), ..normal() }
}

/// The path of a partial copy of [`GGUF`].
fn partial(mock: &Mock, ending: &str) -> PathBuf {
    fs::create_dir_all(mock.cached("blobs")).unwrap();
    mock.cached(&format!("blobs/{}.{ending}", hash(GGUF, &normal().content("c0", GGUF))))
}

#[test]
fn a_download_fills_the_standard_cache_once() {
    let mock = Mock::start();
    let path = mock.fetch("o/n:Q8_0", normal()).path.unwrap();
    assert_eq!(path, mock.cached("snapshots/c0").join(FILES[6]));
    assert_eq!(fs::read(path).unwrap(), normal().content("c0", FILES[6]));
    assert_eq!(fs::read_to_string(mock.cached("refs/main")).unwrap(), "c0");
    assert_eq!(mock.fetch("o/n:Q8_0", normal()).requests.len(), 1);
}

#[test]
fn a_pipeline_is_fetched_part_by_part_and_then_opens_offline() {
    const PIPELINE: &[&str] = &[
        "model_index.json",
        "scheduler/scheduler_config.json",
        "transformer/config.json",
        "transformer/diffusion_pytorch_model.safetensors",
        "vae/config.json",
        "vae/diffusion_pytorch_model.safetensors",
        "tokenizer/tokenizer.json",
        "text_encoder/config.json",
        "text_encoder/model.safetensors",
        "text_encoder/model.fp16.safetensors",
        "single-file.safetensors",
    ];
    let pipeline = || Behaviour { files: Some(PIPELINE), ..normal() };
    let mut mock = Mock::start();
    for (text_encoder, fetched) in [(false, 6), (true, 9)] {
        let need = Need::Diffusion { text_encoder, vae: true };
        mock.settings.offline = true;
        assert!(mock.fetch_for(need, "o/n", pipeline()).path.is_err(), "a part is still missing");
        for offline in [false, true] {
            mock.settings.offline = offline;
            let folder = mock.fetch_for(need, "o/n", pipeline()).path.unwrap();
            for (index, file) in PIPELINE.iter().enumerate() {
                let expected = (index < fetched).then(|| normal().content("c0", file));
                assert_eq!(fs::read(folder.join(file)).ok(), expected, "{file}");
            }
        }
    }
}

#[test]
fn the_index_says_which_files_hold_the_weights_unless_it_is_stale() {
    const SHARDS: [&str; 2] = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"];
    const LAYERS: [&str; 2] = ["layers-0.safetensors", "outside.safetensors"];
    const WITH_MTP: [&str; 3] = [SHARDS[0], SHARDS[1], "mtp.safetensors"];
    const BESIDE_WHOLE: [&str; 2] = ["model.safetensors", "model_visual.safetensors"];
    const SMALL: [&str; 4] =
        ["config.json", "chat_template.json", "tokenizer.json", "model.safetensors.index.json"];
    const COPY: &str = "consolidated.safetensors";
    for (weights, indexed) in [
        (&LAYERS[..], &LAYERS[..]),
        (&WITH_MTP, &WITH_MTP),
        (&BESIDE_WHOLE, &BESIDE_WHOLE),
        (&BESIDE_WHOLE[..1], &SHARDS),
        (&SHARDS, &["model-1-of-5.safetensors"]),
    ] {
        let files = &*[&SMALL, weights, &[COPY]].concat().leak();
        let repository = || Behaviour { files: Some(files), indexed, ..normal() };
        let mut mock = Mock::start();
        let folder = mock.fetch("o/n", repository()).path.unwrap();
        let missing = Vec::from_iter(files.iter().filter(|file| !folder.join(file).exists()));
        assert_eq!(missing, [&COPY]);

        mock.settings.offline = true;
        assert_eq!(mock.fetch("o/n", repository()).path.unwrap(), folder);
        fs::remove_file(folder.join(weights[weights.len() - 1])).unwrap();
        assert!(mock.fetch("o/n", repository()).path.is_err(), "{weights:?} are incomplete");
    }
}

#[test]
fn a_repository_without_a_drafter_is_told_apart_from_a_failure() {
    let mock = Mock::start();
    let id = Id::parse("o/n:F16", &mock.settings.endpoint).unwrap();
    assert!(fetch(&mock.settings, &id, Need::Drafter).unwrap_err().is::<NoCompanion>());
    let unreachable = mock.fetch_for(Need::Drafter, "o/n:F16", refusing(503, "GET"));
    assert!(unreachable.path.unwrap_err().contains("503") && unreachable.waits.is_empty());
}

#[test]
fn the_token_follows_redirects_within_the_hub_and_never_reaches_storage() {
    let mock = Mock::start();
    let fetched = mock.fetch("old/name", normal());
    let weights = fs::read(fetched.path.unwrap().join(FILES[3])).unwrap();
    assert_eq!(weights, normal().content("c0", FILES[3]));
    let storage = format!("host: {}", mock.storage.trim_start_matches("http://"));
    let is_storage = |request: &String| request.lines().any(|line| line == storage);
    assert_eq!(fetched.requests.iter().filter(|it| is_storage(it)).count(), 2);
    for request in &fetched.requests {
        assert_eq!(request.contains("Bearer made-up"), !is_storage(request), "{request}");
    }
}

#[test]
fn a_password_in_the_endpoint_is_in_no_message() {
    let mut mock = Mock::start();
    let shown = mock.settings.endpoint.clone();
    mock.settings.endpoint = shown.replace("://", "://name:secret@");
    for status in [200, 404, 503] {
        let error = mock.fetch("o/n", refusing(status, "GET")).path.unwrap_err();
        assert!(error.contains(&shown) && !error.contains("secret"), "{error}");
    }
}

#[test]
fn an_expired_token_does_not_block_a_public_model() {
    let mock = Mock::start();
    let fetched = mock.fetch("o/n", refusing(401, "Bearer"));
    assert!(fetched.path.unwrap().join(FILES[3]).exists());
    assert_eq!(fetched.requests.iter().filter(|it| it.contains("Bearer")).count(), 1);
}

#[test]
fn requests_go_through_the_proxy_for_their_scheme() {
    for (variable, is_used) in [("HTTP_PROXY", true), ("HTTPS_PROXY", false)] {
        let mut mock = Mock::start();
        mock.settings.proxies =
            Proxies::from_variables(|name| (name == variable).then(|| mock.storage.clone()));
        let fetched = mock.fetch("o/n:F16", normal());
        assert!(fetched.path.unwrap().exists());
        assert_eq!(fetched.requests[0].starts_with("CONNECT"), is_used);
    }
}

#[test]
fn a_revision_has_its_own_ref_and_never_stands_in_for_another() {
    let mut mock = Mock::start();
    let revisions = [("v1", "c-v1"), ("refs/pr/3", "c-refs-pr-3"), ("c7", "c7")];
    for offline in [false, true] {
        mock.settings.offline = offline;
        for (revision, commit) in revisions {
            let path = mock.fetch(&format!("o/n:F16@{revision}"), normal()).path.unwrap();
            assert_eq!(fs::read(path).unwrap(), normal().content(commit, GGUF));
        }
    }
    assert_eq!(fs::read_to_string(mock.cached("refs/refs/pr/3")).unwrap(), "c-refs-pr-3");
    assert!(mock.fetch("o/n:F16", normal()).path.unwrap_err().contains("HF_HUB_OFFLINE"));
}

#[test]
fn a_broken_download_resumes() {
    let mock = Mock::start();
    let stuck =
        mock.fetch("o/n:F16", Behaviour { cut: Some(300), ignores_ranges: true, ..normal() });
    assert!(stuck.path.unwrap_err().contains("stopped at 300 of 1000 bytes"));
    assert_eq!(stuck.waits, [1, 2, 4, 8, 8]);
    // That is also all that Ctrl-C would leave.
    let left = mock.blobs();
    assert!(left.len() == 1 && left[0].extension().unwrap() == "incomplete", "{left:?}");
    assert!(!mock.cached("snapshots").exists());

    let fetched = mock.fetch("o/n:F16", Behaviour { cut: Some(300), ..normal() });
    assert_eq!(fs::read(fetched.path.unwrap()).unwrap(), normal().content("c0", GGUF));
    let gets = fetched.requests.iter().filter(|it| it.starts_with("GET /bytes"));
    let ranges = gets.map(|it| it.lines().find_map(|line| line.strip_prefix("range: bytes=")));
    assert_eq!(Vec::from_iter(ranges), ["0-65535", "300-", "600-", "900-"].map(Some));
    assert_eq!((mock.blobs().len(), fetched.waits.len()), (1, 0));
}

#[test]
fn a_partial_file_that_another_process_is_writing_is_left_alone() {
    let mock = Mock::start();
    let path = partial(&mock, "other.incomplete");
    let mut other = File::create(&path).unwrap();
    let written = std::thread::scope(|scope| {
        let fetching = scope.spawn(|| mock.fetch("o/n:F16", normal()).path.unwrap());
        let mut written = 0;
        while !fetching.is_finished() {
            written += other.write(b"x").unwrap();
            std::thread::sleep(Duration::from_millis(20));
        }
        assert_eq!(fs::read(fetching.join().unwrap()).unwrap(), normal().content("c0", GGUF));
        written
    });
    assert_eq!(fs::read(path).unwrap(), vec![b'x'; written]);
}

#[test]
fn a_damaged_partial_file_is_replaced_in_the_same_run() {
    let mock = Mock::start();
    let mut file = File::create(partial(&mock, "incomplete")).unwrap();
    file.write_all(&[0; 400]).and_then(|()| file.set_modified(SystemTime::UNIX_EPOCH)).unwrap();
    drop(file);
    let path = mock.fetch("o/n:F16", normal()).path.unwrap();
    assert_eq!((fs::read(path).unwrap(), mock.blobs().len()), (normal().content("c0", GGUF), 1));
}

#[test]
fn a_failed_download_names_its_cause_and_keeps_nothing() {
    let mut mock = Mock::start();
    for (id, behaviour, expected) in [
        ("o/n:F16", Behaviour { damages: Some(GGUF), ..normal() }, "arrived damaged"),
        ("o/n", Behaviour { damages: Some("config.json"), ..normal() }, "config.json arrived dam"),
        ("o/n", refusing(401, ""), "that the token is valid"),
        ("o/n", refusing(503, ""), "cannot reach"),
        ("o/n", refusing(200, ""), "proxy or login page"),
        ("o/n:Q2_K", normal(), "no Q2_K file; it has m-F16.gguf, m-BF16.gguf, big/"),
        ("o/n/../outside.gguf", normal(), "has no file"),
    ] {
        let error = mock.fetch(id, behaviour).path.unwrap_err();
        assert!(error.contains(expected), "{error}");
        assert_eq!(mock.blobs().len(), 0);
    }
    mock.settings.token = None;
    assert!(mock.fetch("o/n", refusing(401, "")).path.unwrap_err().contains("set HF_TOKEN"));
}

#[test]
fn retries_back_off_and_wait_as_long_as_the_hub_asks() {
    let fetch = |status, headers: &str, count| {
        let first_responses = vec![(status, format!("{headers}\r\n")); count].into();
        Mock::start().fetch("o/n:F16", Behaviour { first_responses, ..normal() })
    };
    for (status, headers, count, waits, succeeds) in [
        (503, "x: y", 5, &[1, 2, 4, 8, 8][..], true),
        (503, "x: y", 6, &[1, 2, 4, 8, 8], false),
        (429, "retry-after: 37", 2, &[37, 37], true),
        (429, "ratelimit: \"api\";r=0;t=55", 1, &[55], true),
        (503, "ratelimit: \"api\";r=499;t=55", 1, &[1], true),
        (429, "retry-after: 86400", 1, &[], false),
        (404, "x: y", 1, &[], false),
    ] {
        let fetched = fetch(status, headers, count);
        assert_eq!((&*fetched.waits, fetched.path.is_ok()), (waits, succeeds), "{headers}");
    }
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(300));
    assert!(matches!(fetch(503, &format!("retry-after: {date}"), 1).waits[..], [280..=300]));
}

#[test]
fn an_unknown_architecture_is_refused_before_its_weights_are_fetched() {
    for (id, small_files) in [("o/n", 1), ("o/n:Q8_0", 0)] {
        let (mock, other) =
            (Mock::start(), || Behaviour { architecture: Some("rwkv7"), ..normal() });
        let error = mock.fetch(id, other()).path.unwrap_err();
        assert!(error.contains("`rwkv7`") && error.contains("llama"), "{error}");
        assert_eq!(mock.blobs().len(), small_files);
        assert!(mock.fetch_for(Need::Tokenizer, id, other()).path.unwrap().exists());
    }
}

#[test]
fn another_name_for_a_supported_architecture_is_fetched() {
    let alias = Behaviour { architecture: Some("ministral"), ..normal() };
    assert_eq!(Mock::start().fetch("o/n", alias).path.err(), None);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_the_cause_that_a_download_gives() {
    let mock = Mock::start();
    std::os::unix::fs::symlink("/dev/full", partial(&mock, "incomplete")).unwrap();
    let id = super::Id::parse("o/n:F16", "").unwrap();
    let error = super::fetch(&mock.settings, &id, Need::Model).unwrap_err();
    assert_eq!(
        error.downcast_ref().map(std::io::Error::kind),
        Some(std::io::ErrorKind::StorageFull)
    );
}

#[test]
fn a_cached_model_serves_at_once_whatever_the_hub_says() {
    let mut mock = Mock::start();
    let path = Ok(mock.fetch("o/n", normal()).path.unwrap());
    let refusals = [401, 403, 404, 429, 503, 200].map(|status| refusing(status, ""));
    // A gated model's files are listed for everyone.
    let gated = Behaviour { commit: Some("c1"), ..refusing(403, "/resolve/") };
    for behaviour in refusals.into_iter().chain([gated]) {
        let fetched = mock.fetch("o/n", behaviour);
        assert_eq!((&fetched.path, fetched.waits.len()), (&path, 0));
    }
    mock.settings.offline = true;
    let fetched = mock.fetch("o/n", normal());
    assert_eq!((fetched.path, fetched.requests.len()), (path, 0));
    assert!(mock.fetch("o/n:F16", normal()).path.unwrap_err().contains("HF_HUB_OFFLINE"));
}

#[test]
fn a_cached_model_serves_after_a_part_of_a_newer_commit_has_been_fetched() {
    let mock = Mock::start();
    let path = Ok(mock.fetch("o/n", normal()).path.unwrap());
    let tokenizer = mock.fetch_for(Need::Tokenizer, "o/n", at("c1")).path;
    assert_eq!(tokenizer, Ok(mock.cached("snapshots/c1")));
    assert_eq!(mock.fetch("o/n", refusing(503, "")).path, path);

    let one_shard = Behaviour { commit: Some("c1"), ..refusing(404, FILES[3]) };
    assert_eq!(mock.fetch("o/n", one_shard).path, path);
    assert!(mock.cached("snapshots/c1").join(FILES[2]).exists());
    assert_eq!(mock.fetch("o/n", refusing(503, "")).path, path);

    assert_eq!(mock.fetch("o/n", at("c1")).path, tokenizer);
    assert_eq!(mock.fetch("o/n", refusing(503, "")).path, tokenizer);
}

#[test]
fn a_cache_that_cannot_be_written_serves_what_it_has() {
    let mock = Mock::start();
    let path = Ok(mock.fetch("o/n", normal()).path.unwrap());
    // Modes do not stop root, but a file in the place of a folder stops everyone.
    for blocked in [mock.cached(".quantmill"), mock.settings.cache.join(".locks")] {
        fs::remove_dir_all(&blocked).and_then(|()| fs::write(&blocked, "")).unwrap();
    }
    fs::write(mock.cached("snapshots/c1"), "").unwrap();
    assert_eq!(mock.fetch("o/n", normal()).path, path);
    assert_eq!(mock.fetch("o/n", at("c1")).path, path);
}
