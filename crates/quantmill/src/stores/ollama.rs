//! ollama's store. `manifests/HOST/NAMESPACE/NAME/TAG` lists a model's layers, and each layer is a
//! file in `blobs/`, named by its digest.

use std::env;
use std::path::{Path, PathBuf};

use quantmill_files::read_json;
use serde_json::Value;

use super::{Modelfile, StoredModel};
use crate::naming::files_under;

/// Where the Linux installer's service keeps its models.
const SERVICE_STORE: &str = "/usr/share/ollama/.ollama/models";
/// What names leave out.
const DEFAULT_PREFIXES: [&str; 2] = ["registry.ollama.ai/library/", "registry.ollama.ai/"];

pub fn list() -> Vec<StoredModel> {
    let roots = match env::var_os("OLLAMA_MODELS").filter(|it| !it.is_empty()) {
        Some(root) => vec![PathBuf::from(root)],
        None => {
            let own = env::home_dir().map(|home| home.join(".ollama/models"));
            own.into_iter().chain([SERVICE_STORE.into()]).collect()
        }
    };
    let models_in = |root: PathBuf| {
        files_under(&root.join("manifests")).into_iter().filter_map(move |it| read(&root, &it))
    };
    roots.into_iter().flat_map(models_in).collect()
}

/// `owner/name` without a tag is a hub id, so only a name without an owner may leave out `:latest`.
pub fn find(name: &str) -> Option<StoredModel> {
    let name = if name.contains([':', '/']) { name.into() } else { format!("{name}:latest") };
    list().into_iter().find(|it| it.name.eq_ignore_ascii_case(&name))
}

/// A cloud model has no weights, and so is none.
fn read(root: &Path, manifest: &str) -> Option<StoredModel> {
    let json: Value = read_json(&root.join("manifests").join(manifest)).ok()?;
    let blob = |kind: &str| {
        let media_type = format!("application/vnd.ollama.image.{kind}");
        let layer = json["layers"].as_array()?.iter().find(|it| it["mediaType"] == media_type)?;
        let hash = layer["digest"].as_str()?.strip_prefix("sha256:")?;
        let is_hash = hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash.then(|| root.join(format!("blobs/sha256-{hash}")))
    };
    let short = DEFAULT_PREFIXES.iter().find_map(|prefix| manifest.strip_prefix(prefix));
    let (name, tag) = short.unwrap_or(manifest).rsplit_once('/')?;
    let (path, projector) = (blob("model").filter(|it| it.is_file())?, blob("projector"));
    let files = [path.clone()].into_iter().chain(projector.clone());
    let stored = StoredModel::new("ollama", format!("{name}:{tag}"), path, files);
    let modelfile = Modelfile {
        system: blob("system"),
        parameters: blob("params"),
        has_messages: blob("messages").is_some(),
    };
    Some(StoredModel { projector, adapter: blob("adapter"), modelfile, ..stored })
}
