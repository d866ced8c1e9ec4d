//! What an output may replace, and what it keeps of that.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::vae::TestDir;
use crate::{LLAMA, fixtures};

const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";

/// Has a pipeline in `~pipeline`, a checkpoint in `~llama`, and `~p.png`.
fn dir_with_copies() -> TestDir {
    let dir = TestDir::new();
    for (from, to) in
        [(dir.path("@sd").into(), "~pipeline/vae"), (fixtures().join(LLAMA), "~llama")]
    {
        fs::create_dir_all(dir.path(to)).unwrap();
        for file in from.read_dir().unwrap().flatten() {
            let copy = dir.path(&format!("{to}/{}", file.file_name().display()));
            fs::copy(file.path(), copy).unwrap();
        }
    }
    fs::copy(dir.path("@small.png"), dir.path("~p.png")).unwrap();
    dir
}

#[track_caller]
fn assert_refused(outcome: crate::Outcome, what: &str) {
    let is_refused = outcome.code == 2 && outcome.stderr.contains("would replace");
    assert!(is_refused, "{what}: {}", outcome.stderr);
}

#[test]
fn no_command_writes_over_an_input_by_any_link() {
    let dir = dir_with_copies();
    let (weights, shard) = (format!("~pipeline/vae/{WEIGHTS}"), "~m-00002-of-00002.gguf");
    for name in ["~m-00001-of-00002.gguf", shard] {
        fs::copy(dir.path("~llama/model.gguf"), dir.path(name)).unwrap();
    }
    fs::copy(dir.path("@sd/latents.npy"), dir.path("~z.npy")).unwrap();
    fs::write(dir.path("~llama/chat_template.jinja"), "x").unwrap();
    let skill = format!("convert {LLAMA} --quant f16 --skill x={} OUT", dir.path("~tuned.cmf"));
    fs::copy(dir.path("@released/0.1.0/model.cmf"), dir.path("~tuned.cmf")).unwrap();
    for (line, input, ending) in [
        (&*format!("vae encode {weights} ~p.png -o OUT"), &*weights, "safetensors"),
        (&format!("vae encode {weights} ~p.png -o OUT"), "~pipeline/vae/config.json", "npy"),
        ("vae encode ~pipeline/vae ~p.png -o OUT", &weights, "safetensors"),
        ("vae encode ~pipeline ~p.png -o OUT", &weights, "safetensors"),
        ("vae roundtrip @sd ~p.png -o OUT", "~p.png", "png"),
        ("vae decode @sd ~z.npy -o OUT", "~z.npy", "npy"),
        ("convert ~llama/model.gguf --quant F16 OUT", "~llama/model.gguf", "gguf"),
        ("convert ~m-00001-of-00002.gguf --quant F16 OUT", shard, "gguf"),
        ("convert ~llama --quant F16 OUT", "~llama/model.safetensors", "gguf"),
        ("convert ~llama/model.safetensors --quant F16 OUT", "~llama/chat_template.jinja", "gguf"),
        (&skill, "~tuned.cmf", "cmf"),
    ] {
        let (input, links) = (dir.path(input), TestDir::new());
        let before = fs::read(&input).unwrap();
        let [soft, hard] = ["soft", "hard"].map(|name| links.path(&format!("~{name}.{ending}")));
        symlink(&input, &soft).and_then(|()| fs::hard_link(&input, &hard)).unwrap();
        for out in [&input, &soft, &hard].into_iter().filter(|out| out.ends_with(ending)) {
            assert_refused(dir.run(&line.replace("OUT", out)), &format!("{line} to {out}"));
            assert!(fs::read(&input).unwrap() == before);
        }
    }
}

#[test]
fn no_command_writes_over_a_model_in_the_hub_cache() {
    let dir = TestDir::new();
    let cached = |path: &str| dir.path(&format!("~models--o--n/{path}"));
    for folder in ["refs", "blobs", "snapshots/c0"] {
        fs::create_dir_all(cached(folder)).unwrap();
    }
    fs::write(cached("refs/main"), "c0").unwrap();
    fs::copy(fixtures().join(crate::GGUF), cached("blobs/0")).unwrap();
    symlink("../../blobs/0", cached("snapshots/c0/m.gguf")).unwrap();
    symlink(cached("blobs/0"), dir.path("~link.gguf")).unwrap();
    for out in [cached("snapshots/c0/m.gguf"), dir.path("~link.gguf")] {
        let mut command = crate::command("convert o/n --quant F16", &[&out]);
        command.env("HF_HUB_CACHE", dir.path("~"));
        assert_refused(crate::finish(command, b""), &out);
    }
}

#[test]
fn an_output_beside_a_lone_input_file_can_be_written_again() {
    let dir = dir_with_copies();
    for _ in 0..2 {
        dir.vae(&format!("encode ~pipeline/vae/{WEIGHTS} ~p.png -o ~pipeline/vae/z.safetensors"));
        dir.run("convert ~llama/model.gguf ~llama/other.gguf --quant F16").objects();
    }
}

#[test]
fn a_replaced_output_keeps_its_mode_and_its_symlink() {
    for (line, ending, magic) in [
        ("vae encode @sd @small.png -o", "npy", &b"\x93NUMPY"[..]),
        ("convert llama --quant F16", "gguf", b"GGUF"),
    ] {
        let dir = TestDir::new();
        let [link, file] = ["~link", "~real/file"].map(|it| dir.path(&format!("{it}.{ending}")));
        fs::create_dir(dir.path("~real")).unwrap();
        symlink(format!("real/file.{ending}"), &link).unwrap();
        // At first the link leads nowhere.
        for mode in [None, Some(0o600), Some(0o664)] {
            if let Some(mode) = mode {
                fs::write(&file, "earlier").unwrap();
                fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
            }
            dir.run(&format!("{line} {link}")).objects();
            assert!(fs::read_link(&link).is_ok() && fs::read(&file).unwrap().starts_with(magic));
            let found = fs::metadata(&file).unwrap().permissions().mode() & 0o777;
            assert_eq!(found, mode.unwrap_or(found));
        }
    }
}

#[test]
fn an_output_that_leads_to_no_regular_file_is_refused() {
    let dir = TestDir::new();
    let _socket = std::os::unix::net::UnixListener::bind(dir.path("~socket")).unwrap();
    for (target, words) in [("socket", "not a regular file"), ("z.npy", "form a loop")] {
        symlink(target, dir.path("~z.npy")).unwrap();
        let outcome = dir.run("vae encode @sd @small.png -o ~z.npy");
        assert!(outcome.code == 1 && outcome.stderr.contains(words), "{}", outcome.stderr);
        fs::remove_file(dir.path("~z.npy")).unwrap();
    }
}
