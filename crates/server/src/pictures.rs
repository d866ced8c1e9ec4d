//! The pictures of a request: taken out of its messages, decoded within limits, and resized.
//!
//! They come only as data URLs. The server opens no path and fetches no address that a client names.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use quantmill_engine::vision::{Picture, PictureReader};
use quantmill_pictures::decode;
use quantmill_pictures::image::DynamicImage;
use quantmill_text::{Chat, PictureText};
use serde_json::{Value, json};

use crate::error::{Error, Result};

const MAX_PICTURES: usize = 256;
/// The most pixels of one picture, and of all pictures of a request.
const MAX_PIXELS: u64 = 1 << 26;
const MAX_TOTAL_PIXELS: u64 = 1 << 30;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// How PNG, JPEG and WebP files start in base64. JSON may escape a slash.
const SIGNATURES: [&[u8]; 4] = [b"iVBORw0KGgo", b"/9j/", br"\/9j\/", b"UklGR"];

/// The bytes of a JSON body that are not within what seems to be a picture.
pub fn bytes_beside_pictures(body: &[u8]) -> usize {
    let runs = body.split(|byte| !byte.is_ascii_alphanumeric() && !br"+/=\".contains(byte));
    let pictures = runs.filter(|run| SIGNATURES.iter().any(|start| run.starts_with(start)));
    body.len() - pictures.map(<[u8]>::len).sum::<usize>()
}

/// Takes the base64 of each picture out of a chat, in order. Their parts stay.
pub fn take_from(chat: &mut Chat) -> Result<Vec<String>> {
    let contents = chat.messages.iter_mut().filter_map(|it| it.get_mut("content")?.as_array_mut());
    let mut pictures = vec![];
    for part in contents.flatten().filter(|part| part["type"] == "image_url") {
        if pictures.len() == MAX_PICTURES {
            return Err(refusal(
                MAX_PICTURES,
                format!("a request may have {MAX_PICTURES} pictures"),
            ));
        }
        let given = std::mem::replace(part, json!({ "type": "image_url" }));
        let url = given["image_url"].get("url").unwrap_or(&given["image_url"]);
        let data = url.as_str().and_then(base64_of).ok_or_else(|| {
            let cure = "send its file as a data URL, `data:image/png;base64,...`";
            refusal(pictures.len(), format!("this server fetches no URL and opens no path; {cure}"))
        })?;
        pictures.push(data.into());
    }
    Ok(pictures)
}

/// The part that stands for a picture, if `url` is a data URL.
pub fn part_for(url: String) -> Option<Value> {
    base64_of(&url).is_some().then(|| json!({ "type": "image_url", "image_url": { "url": url } }))
}

/// What stands for each picture in a prompt.
pub fn texts(reader: &PictureReader, files: &[String]) -> Result<Vec<PictureText>> {
    let mut texts = vec![];
    for_each_image(files, |index, image| {
        texts.push(reader.text(&image).map_err(|error| refusal(index, error))?);
        Ok(())
    })?;
    Ok(texts)
}

/// Each picture, resized. It stops once they cannot fit in `context` tokens.
pub fn read(reader: &PictureReader, files: &[String], context: usize) -> Result<Vec<Picture>> {
    let (mut pictures, mut rows) = (vec![], 0);
    for_each_image(files, |index, image| {
        let picture = reader.read(image).map_err(|error| refusal(index, error))?;
        rows += picture.text.rows();
        pictures.push(picture);
        if rows > context {
            Err(Error::overflow(format!("at least {rows}"), context))
        } else {
            Ok(())
        }
    })?;
    Ok(pictures)
}

/// Decodes one picture at a time, so that only one is in memory at its full size.
fn for_each_image(
    files: &[String],
    mut take: impl FnMut(usize, DynamicImage) -> Result<()>,
) -> Result<()> {
    let mut pixels = 0;
    for (index, data) in files.iter().enumerate() {
        // Some encoders break their lines.
        let data = Vec::from_iter(data.bytes().filter(|byte| !byte.is_ascii_whitespace()));
        let file = BASE64.decode(data).map_err(|_| refusal(index, "its data is not base64"))?;
        let image = decode(&file, MAX_PIXELS).map_err(|error| match error {
            quantmill_pictures::Error::Codec(problem) => {
                refusal(index, "it is no PNG, JPEG or WebP file that can be read")
                    .with_detail(problem)
            }
            other => refusal(index, other),
        })?;
        pixels += u64::from(image.width()) * u64::from(image.height());
        if pixels > MAX_TOTAL_PIXELS {
            return Err(refusal(
                index,
                format!("a request may have {MAX_TOTAL_PIXELS} pixels in all"),
            ));
        }
        take(index, image)?;
    }
    Ok(())
}

/// The file's content decides its format, so the URL's media type plays no part.
fn base64_of(url: &str) -> Option<&str> {
    let (header, data) = url.strip_prefix("data:")?.split_once(',')?;
    header.ends_with(";base64").then_some(data)
}

fn refusal(index: usize, problem: impl std::fmt::Display) -> Error {
    Error::invalid(format!("picture {}: {problem}", index + 1))
}
