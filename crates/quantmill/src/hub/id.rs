//! Hub ids, as people write them and as they copy them from a browser.

use percent_encoding::percent_decode_str;

const HOSTS: [&str; 3] = ["hf.co/", "huggingface.co/", "www.huggingface.co/"];
const MODEL_ENDINGS: [&str; 3] = [".gguf", ".safetensors", ".cmf"];

/// `owner/name`, `owner/name:TYPE` or `owner/name/FILE`, with `@REVISION` after the name or at the
/// end; or the URL of a repository or a file.
#[derive(Debug, PartialEq)]
pub struct Id {
    pub repository: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    pub selector: Selector,
}

#[derive(Debug, PartialEq)]
pub enum Selector {
    Whole,
    Type(String),
    File(String),
}

impl Id {
    /// A URL may be one of the public hub or of `endpoint`.
    pub fn parse(text: &str, endpoint: &str) -> Option<Self> {
        let bare = ["https://", "http://"].iter().find_map(|scheme| text.strip_prefix(scheme));
        let url_path = (text.strip_prefix(&format!("{endpoint}/")))
            .or_else(|| HOSTS.iter().find_map(|host| bare.unwrap_or(text).strip_prefix(host)));
        let path = match url_path {
            Some(path) => path.split(['?', '#']).next()?.trim_end_matches('/'),
            None => text.strip_prefix("hf://").unwrap_or(text),
        };
        let (owner, rest) = path.split_once('/')?;
        let (name, rest) = rest.split_at(rest.find(['/', ':', '@']).unwrap_or(rest.len()));

        let page = ["/resolve/", "/blob/", "/tree/"].iter().find_map(|it| rest.strip_prefix(it));
        let (revision, rest) = match rest.strip_prefix('@').or(url_path.and(page)) {
            Some(revised) => split_revision(revised),
            None => match rest.rsplit_once('@') {
                // A file's own name may have an `@`.
                Some((part, revision)) if !has_model_ending(revision) => (revision, part),
                _ => ("main", rest),
            },
        };
        let decode = |text| percent_decode_str(text).decode_utf8().ok().map(String::from);
        let selector = match rest.split_at_checked(1) {
            Some((":", kind)) => Selector::Type(kind.into()),
            Some((_, file)) if url_path.is_some() => Selector::File(decode(file)?),
            Some((_, file)) => Selector::File(file.into()),
            // Far more likely a mistyped path than a repository.
            None if has_model_ending(name) && url_path.is_none() => return None,
            None => Selector::Whole,
        };
        let (repository, revision) = (format!("{owner}/{name}"), decode(revision)?);
        (is_name(owner) && is_name(name) && is_relative_path(&revision)).then_some(Self {
            repository,
            revision,
            selector,
        })
    }
}

/// A revision ends at the next `/` or `:`, except for a pull request's, `refs/pr/N`.
fn split_revision(text: &str) -> (&str, &str) {
    let last = text.strip_prefix("refs/pr/").unwrap_or(text);
    text.split_at(text.len() - last.len() + last.find(['/', ':']).unwrap_or(last.len()))
}

fn has_model_ending(name: &str) -> bool {
    MODEL_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Whether `name` is safe as one component of a URL or a path.
pub fn is_name(name: &str) -> bool {
    name.starts_with(|char: char| char.is_ascii_alphanumeric() || char == '_')
        && name.chars().all(|char| char.is_ascii_alphanumeric() || "-_.".contains(char))
}

/// Whether `path` stays within the folder of the cache that it is joined to.
pub fn is_relative_path(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':']))
}
