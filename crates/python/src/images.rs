//! Pictures, and the models that draw them.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;
use quantmill::{DrawOptions, PainterOptions, Picture};

use crate::{Loading, interruptible};

#[derive(FromPyObject)]
pub enum GivenPicture {
    File(PyBackedBytes),
    Path(PathBuf),
    /// The width, the height and the pixels.
    Rgb(usize, usize, PyBackedBytes),
}

impl GivenPicture {
    pub fn read(self) -> quantmill::Result<Picture> {
        match self {
            Self::File(file) => Picture::decode(&file),
            Self::Path(path) => Picture::open(path),
            Self::Rgb(width, height, pixels) => Picture::from_rgb(width, height, pixels.to_vec()),
        }
    }
}

#[pyclass(frozen)]
pub struct Painter(Arc<quantmill::Painter>);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Drawing {
    size: Option<[usize; 2]>,
    steps: Option<usize>,
    seed: Option<u64>,
    guidance: Option<f32>,
    negative_prompt: Option<String>,
    references: Vec<GivenPicture>,
    image: Option<GivenPicture>,
    strength: Option<f64>,
    mask: Option<GivenPicture>,
}

#[pymethods]
impl Painter {
    /// `parts` are the text encoder, the tokenizer and the autoencoder.
    #[new]
    fn new(
        py: Python,
        name: PathBuf,
        loading: Loading,
        parts: [Option<PathBuf>; 3],
        loras: Vec<(PathBuf, f32)>,
    ) -> PyResult<Self> {
        interruptible(py, move |observer| {
            let mut options = PainterOptions::default();
            [options.text_encoder, options.tokenizer, options.autoencoder] = parts;
            (options.recipe, options.precision) = (loading.recipe()?, loading.precision());
            (options.memory, options.loras, options.observer) = (loading.memory, loras, observer);
            Ok(Self(quantmill::Painter::load_with(&loading.device()?, name, &options)?.into()))
        })
    }

    /// The width, the height and the pixels.
    fn draw<'py>(
        &self,
        py: Python<'py>,
        prompt: String,
        given: Drawing,
    ) -> PyResult<(usize, usize, Bound<'py, PyByteArray>)> {
        let painter = Arc::clone(&self.0);
        let picture = interruptible(py, move |observer| {
            let mut options = DrawOptions::default();
            (options.size, options.steps, options.seed) = (given.size, given.steps, given.seed);
            (options.guidance, options.negative_prompt) = (given.guidance, given.negative_prompt);
            (options.strength, options.observer) = (given.strength, observer);
            options.references =
                given.references.into_iter().map(GivenPicture::read).collect::<Result<_, _>>()?;
            options.image = given.image.map(GivenPicture::read).transpose()?;
            options.mask = given.mask.map(GivenPicture::read).transpose()?;
            painter.draw(&prompt, &options)
        })?;
        let [width, height] = picture.size();
        Ok((width, height, PyByteArray::new(py, &picture.to_rgb())))
    }
}
