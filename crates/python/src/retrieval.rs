//! Embedders and rerankers. Their floats go to numpy as a bytearray.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use quantmill::{EncodeOptions, EncoderOptions};

use crate::{Loading, interruptible};

#[pyclass(frozen)]
pub struct Encoder(Arc<quantmill::Encoder>);

#[pymethods]
impl Encoder {
    #[new]
    fn new(py: Python, name: PathBuf, loading: Loading, context: Option<usize>) -> PyResult<Self> {
        interruptible(py, move |observer| {
            let mut options = EncoderOptions::default();
            (options.recipe, options.precision) = (loading.recipe()?, loading.precision());
            (options.memory, options.context, options.observer) =
                (loading.memory, context, observer);
            Ok(Self(quantmill::Encoder::load_with(&loading.device()?, name, &options)?.into()))
        })
    }

    #[getter]
    fn dimensions(&self) -> Option<usize> {
        self.0.dimensions()
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.0.warnings().into()
    }

    /// The scores of `texts` for a query, or else their embeddings.
    fn run<'py>(
        &self,
        py: Python<'py>,
        query: Option<String>,
        texts: Vec<String>,
        prompt_name: Option<String>,
        dimensions: Option<usize>,
        truncate: bool,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let encoder = Arc::clone(&self.0);
        let floats = interruptible(py, move |observer| {
            let mut options = EncodeOptions::default();
            (options.prompt_name, options.dimensions) = (prompt_name, dimensions);
            (options.truncate, options.observer) = (truncate, observer);
            match query {
                Some(query) => encoder.rerank(&query, &texts, &options),
                None => Ok(encoder.embed(&texts, &options)?.concat()),
            }
        })?;
        Ok(PyByteArray::new(py, bytemuck::cast_slice(&floats)))
    }
}
