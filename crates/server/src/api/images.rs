//! OpenAI's Images API, with vLLM-Omni's names for the settings that it lacks.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use multer::{Constraints, Multipart, SizeLimit};
use quantmill_engine::drawing::{DrawJob, DrawRequest, Planner};
use quantmill_pictures::image::{DynamicImage, RgbImage};
use quantmill_pictures::{Encoding, decode, encode};
use serde_json::{Map, Value, json};

use super::Fields;
use crate::app::unix_time;
use crate::error::{Error, Result};
use crate::log::Record;

const MAX_COUNT: usize = 10;
const MAX_STEPS: usize = 200;
const MAX_PIXELS: usize = 2048 * 2048;
const MAX_FORM_BYTES: u64 = 64 << 20;
const MAX_PARTS: usize = 64;
/// For all images of an edit together.
const MAX_GIVEN_PIXELS: u64 = 1 << 26;

/// The fields of a form that are text. Any other is JSON, if it parses as that.
const TEXT_FIELDS: [&str; 3] = ["model", "prompt", "negative_prompt"];

/// A request's body.
#[derive(Default)]
pub struct Form {
    /// A JSON object.
    pub fields: Vec<u8>,
    pub images: Vec<Bytes>,
    pub mask: Option<Bytes>,
}

/// A request that has been checked.
pub struct Order {
    pub job: Arc<DrawJob>,
    pub seeds: Vec<u64>,
    format: String,
    encoding: Encoding,
    as_url: bool,
}

impl Form {
    /// Reads the multipart body of an edit.
    pub async fn read(headers: &HeaderMap, body: Body) -> Result<Self> {
        let kind = headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok());
        let boundary = multer::parse_boundary(kind.unwrap_or_default()).map_err(unreadable)?;
        let limit = Constraints::new().size_limit(SizeLimit::new().whole_stream(MAX_FORM_BYTES));
        let mut parts = Multipart::with_constraints(body.into_data_stream(), boundary, limit);
        let (mut form, mut fields) = (Self::default(), Map::new());
        while let Some(part) = parts.next_field().await.map_err(unreadable)? {
            if part.index() >= MAX_PARTS {
                return Err(Error::invalid(format!("the form has more than {MAX_PARTS} parts")));
            }
            let name = part.name().unwrap_or_default().to_owned();
            match &*name {
                "image" | "image[]" => form.images.push(part.bytes().await.map_err(unreadable)?),
                "mask" => form.mask = Some(part.bytes().await.map_err(unreadable)?),
                _ => {
                    let text = part.text().await.map_err(unreadable)?;
                    let is_scalar = text.len() < 64 && !TEXT_FIELDS.contains(&&*name);
                    let json = is_scalar.then(|| text.parse().ok()).flatten();
                    fields.insert(name, json.unwrap_or(Value::String(text)));
                }
            }
        }
        if form.images.is_empty() {
            return Err(Error::in_field("image", "it is required"));
        }
        Ok(Self { fields: Value::Object(fields).to_string().into(), ..form })
    }

    /// Decodes the images into `request`. The first is started from if there is a mask or a strength,
    /// or if the model takes no references. All others are references.
    fn add_images(&self, request: &mut DrawRequest, planner: &Planner) -> Result<()> {
        let mut pixels_left = MAX_GIVEN_PIXELS;
        let mut open = |field: &str, file: &Bytes| -> Result<DynamicImage> {
            let image = decode(file, pixels_left).map_err(|error| Error::in_field(field, error))?;
            pixels_left -= u64::from(image.width()) * u64::from(image.height());
            Ok(image)
        };
        request.references =
            self.images.iter().map(|it| open("image", it)).collect::<Result<_>>()?;
        request.mask = self.mask.as_ref().map(|file| open("mask", file)).transpose()?;
        let starts = request.mask.is_some() || request.strength.is_some();
        if !self.images.is_empty() && (starts || !planner.model.takes_references) {
            request.image = Some(request.references.remove(0));
        }
        Ok(())
    }
}

impl Order {
    pub fn parse(form: &Form, planner: &Planner, record: &Record) -> Result<Self> {
        let mut fields = Fields::of_body(&form.fields)?;
        fields.take::<String>("model")?;
        if fields.flag("stream")? {
            return Err(Error::in_field("stream", "images are not streamed"));
        }
        if fields.take::<String>("background")?.is_some_and(|it| it == "transparent") {
            return Err(Error::in_field("background", "these models draw only opaque images"));
        }
        let steps = fields.count("steps", 1, MAX_STEPS)?;
        let mut request = DrawRequest {
            prompt: fields.require("prompt")?,
            negative_prompt: fields.take("negative_prompt")?,
            size: size(&mut fields)?,
            steps: fields.count("num_inference_steps", 1, MAX_STEPS)?.or(steps),
            guidance: fields.take("guidance_scale")?,
            shift: fields.take("flow_shift")?,
            strength: fields.take("strength")?,
            ..DrawRequest::default()
        };
        // As in the other routes, -1 asks for a random seed.
        let seed = fields.take::<i128>("seed")?.and_then(|seed| u64::try_from(seed).ok());
        let first = seed.unwrap_or_else(|| fastrand::u32(..).into());
        let count = fields.count("n", 1, MAX_COUNT)?.unwrap_or(1) as u64;

        let format: String = fields.take("output_format")?.unwrap_or_else(|| "png".into());
        let quality = fields.count("output_compression", 0, 100)?;
        let encoding = match (Encoding::named(&format), quality) {
            (Some(Encoding::Jpeg(_)), Some(quality)) => Encoding::Jpeg(quality.max(1) as u8),
            (Some(encoding), _) => encoding,
            (None, _) => return Err(Error::in_field("output_format", "it is png, jpeg or webp")),
        };
        let as_url = match fields.take::<String>("response_format")?.as_deref() {
            Some("url") => true,
            Some("b64_json") | None => false,
            Some(_) => return Err(Error::in_field("response_format", "it is b64_json or url")),
        };
        super::judge_rest(&fields, Default::default(), record)?;
        form.add_images(&mut request, planner)?;
        let seeds = (0..count).map(|index| first.wrapping_add(index)).collect();
        Ok(Self { job: Arc::new(planner.plan(&request)?), seeds, format, encoding, as_url })
    }

    pub fn response(&self, pictures: &[RgbImage], model: &str) -> Result<String> {
        let (mut data, [width, height]) = (vec![], self.job.size);
        let format = self.format.replace("jpg", "jpeg");
        for (picture, &seed) in pictures.iter().zip(&self.seeds) {
            let file = encode(picture, self.encoding, Some(&self.job.settings(seed, model)));
            let file = BASE64_STANDARD.encode(file.map_err(Error::internal)?);
            data.push(match self.as_url {
                true => {
                    json!({ "url": format!("data:image/{format};base64,{file}"), "seed": seed })
                }
                false => json!({ "b64_json": file, "seed": seed }),
            });
        }
        let size = format!("{width}x{height}");
        let response =
            json!({ "created": unix_time(), "data": data, "output_format": format, "size": size });
        Ok(response.to_string())
    }
}

fn size(fields: &mut Fields) -> Result<Option<[usize; 2]>> {
    let Some(text) = fields.take::<String>("size")?.filter(|it| it != "auto") else {
        return Ok(None);
    };
    let sides = text.split_once('x').and_then(|(w, h)| Some([w.parse().ok()?, h.parse().ok()?]));
    let is_allowed = |&[width, height]: &[usize; 2]| width.saturating_mul(height) <= MAX_PIXELS;
    let problem = format!("it is auto, or like 1024x1024 with at most {MAX_PIXELS} pixels");
    sides.filter(is_allowed).map(Some).ok_or_else(|| Error::in_field("size", problem))
}

fn unreadable(error: multer::Error) -> Error {
    match error {
        multer::Error::StreamSizeExceeded { limit } => {
            let message = format!("the body is above the limit of {limit} bytes");
            Error::new(StatusCode::PAYLOAD_TOO_LARGE, message)
        }
        _ => Error::invalid("the body is not multipart/form-data").with_detail(error),
    }
}
