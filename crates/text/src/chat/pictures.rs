//! Pictures in a chat.
//!
//! Each is one stand-in character while the history is repaired and rendered, so it stays with its
//! message wherever that goes. Afterwards it becomes its control tokens and its placeholders.

use serde_json::{Value, json};

use crate::tokenizer::Rendering;
use crate::{Chat, Error, Prompt, Result, Tokenizer};

/// What stands for one picture in a prompt.
#[derive(Clone, Debug)]
pub struct PictureText {
    /// What the template writes for a picture. The rest takes its place.
    pub marker: &'static str,
    /// The token that stands for each row.
    pub placeholder: &'static str,
    /// The text before each run of rows, and the length of that run.
    pub runs: Vec<(String, usize)>,
    /// The text after the last run.
    pub closing: &'static str,
}

/// Where one run of a picture's rows is in a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PictureRun {
    /// The index of the picture among those of the chat.
    pub picture: usize,
    /// The index of the run among those of the picture.
    pub run: usize,
    /// The position of its first row.
    pub start: usize,
}

impl PictureText {
    /// The rows of all its runs.
    pub fn rows(&self) -> usize {
        self.runs.iter().map(|&(_, rows)| rows).sum()
    }
}

/// The chat with content as lists of parts: in the user's messages that have any of `marks`, or with
/// `everywhere` in all messages. A picture's mark follows its part.
pub fn in_parts(mut chat: Chat, marks: &[char], everywhere: bool) -> Chat {
    let text = |text: &str| json!({ "type": "text", "text": text });
    for message in &mut chat.messages {
        let Some(content) = message["content"].as_str() else { continue };
        // Templates differ on pictures in other roles, so those stay within the text.
        if message["role"] == "user" && content.contains(marks) {
            let parts = content.split_inclusive(marks).flat_map(|piece| {
                let (words, mark) = piece.split_at(piece.find(marks).unwrap_or(piece.len()));
                let picture = (!mark.is_empty()).then(|| [json!({ "type": "image" }), text(mark)]);
                (!words.is_empty())
                    .then(|| text(words))
                    .into_iter()
                    .chain(picture.into_iter().flatten())
            });
            message["content"] = Value::from_iter(parts);
        } else if everywhere {
            message["content"] = json!([text(content)]);
        }
    }
    chat
}

impl Tokenizer {
    /// Encodes a rendering in which each of `marks` stands for the picture with the same index.
    pub(crate) fn encode_with_pictures(
        &self,
        Rendering { escaped, escaper }: Rendering,
        marks: &[char],
        pictures: &[PictureText],
        limit: usize,
    ) -> Result<Prompt> {
        if let Some(index) = marks.iter().position(|&mark| !escaped.contains(mark)) {
            let problem = format!("the chat template drops the message with picture {}", index + 1);
            return Err(Error::request("messages", problem));
        }
        self.check_length(&escaped, Some(&escaper), limit)?;
        let mut prompt = Prompt { text: String::new(), ids: vec![], pictures: vec![] };
        let append = |prompt: &mut Prompt, text: &str| -> Result<()> {
            let ids = self.ids(text, Some(&escaper))?;
            prompt.ids.extend(if prompt.ids.is_empty() { self.with_bos(ids) } else { ids });
            prompt.text += &escaper.remove(text);
            Ok(())
        };
        // The text since the last run is tokenised as one, as it is in transformers.
        let mut pending = String::new();
        for piece in escaped.split_inclusive(marks) {
            let Some(picture) = marks.iter().position(|&mark| piece.ends_with(mark)) else {
                pending += piece;
                continue;
            };
            let PictureText { marker, placeholder, runs, closing } = &pictures[picture];
            let piece = piece.trim_end_matches(marks);
            let (written, space) = piece.split_at(piece.trim_end().len());
            let (before, after) =
                written.strip_suffix(marker).map_or((piece, ""), |it| (it, space));
            pending += before;
            // Some GGUF vocabularies lack the placeholder, whose embedding is never read.
            let id = self.control_token(placeholder).unwrap_or(0);
            for (run, (opening, rows)) in runs.iter().enumerate() {
                append(&mut prompt, &(std::mem::take(&mut pending) + opening))?;
                prompt.pictures.push(PictureRun { picture, run, start: prompt.ids.len() });
                prompt.ids.extend(std::iter::repeat_n(id, *rows));
                prompt.text += &placeholder.repeat(*rows);
            }
            pending.extend([closing, after]);
        }
        append(&mut prompt, &pending).map(|()| prompt)
    }
}
