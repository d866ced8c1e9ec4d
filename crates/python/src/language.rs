//! Language models and their answers.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use quantmill::{
    Adapter, Constraint, GenerateOptions, Message, ModelOptions, Reasoning, Tool, ToolCall,
    ToolChoice,
};

use crate::images::GivenPicture;
use crate::{Loading, SIGNAL_PERIOD, interruptible, raise};

#[pyclass(frozen)]
pub struct Model {
    model: quantmill::Model,
    #[pyo3(get)]
    device: String,
}

#[derive(FromPyObject)]
enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct GivenMessage {
    role: String,
    content: String,
    images: Vec<GivenPicture>,
    reasoning: String,
    /// The id, the name and the arguments of each.
    calls: Vec<(String, String, String)>,
    call_id: String,
}

#[pymethods]
impl Model {
    #[new]
    fn new(
        py: Python,
        name: PathBuf,
        loading: Loading,
        context: Option<usize>,
        parallel: Option<usize>,
        adapters: Vec<(String, PathBuf)>,
        pictures: bool,
    ) -> PyResult<Self> {
        interruptible(py, move |observer| {
            let (device, mut options) = (loading.device()?, ModelOptions::default());
            (options.recipe, options.precision) = (loading.recipe()?, loading.precision());
            (options.memory, options.observer) = (loading.memory, observer);
            (options.context, options.parallel, options.pictures) = (context, parallel, pictures);
            options.adapters.extend(adapters.into_iter().map(|it| Adapter::new(it.0, it.1)));
            let model = quantmill::Model::load_with(&device, name, &options)?;
            Ok(Self { model, device: device.id().into() })
        })
    }

    #[getter]
    fn context(&self) -> usize {
        self.model.context()
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.model.warnings().into()
    }

    fn chat(
        &self,
        py: Python,
        messages: Vec<GivenMessage>,
        options: &Bound<PyDict>,
    ) -> PyResult<Answer> {
        let options = self.options(options)?;
        py.detach(|| {
            let messages =
                messages.into_iter().map(GivenMessage::read).collect::<PyResult<Vec<_>>>()?;
            Ok(Answer(self.model.chat(&messages, &options).map_err(raise)?.into()))
        })
    }

    fn complete(&self, py: Python, prompt: Prompt, options: &Bound<PyDict>) -> PyResult<Answer> {
        let options = self.options(options)?;
        let answer = py.detach(|| match prompt {
            Prompt::Text(text) => self.model.complete(&text, &options),
            Prompt::Tokens(ids) => self.model.complete_tokens(&ids, &options),
        });
        Ok(Answer(answer.map_err(raise)?.into()))
    }

    fn tokenize(&self, py: Python, text: &str) -> PyResult<Vec<u32>> {
        py.detach(|| self.model.tokenize(text)).map_err(raise)
    }

    fn detokenize(&self, ids: Vec<u32>) -> PyResult<String> {
        self.model.detokenize(&ids).map_err(raise)
    }
}

impl Model {
    /// The model's defaults, with the given options in their place.
    fn options(&self, given: &Bound<PyDict>) -> PyResult<GenerateOptions> {
        let mut options = self.model.default_options();
        for (name, value) in given {
            let name: String = name.extract()?;
            set(&mut options, &name, &value).map_err(|error| {
                let problem = format!("option `{name}`: {}", error.value(given.py()));
                PyErr::from_type(error.get_type(given.py()), problem)
            })?;
        }
        Ok(options)
    }
}

fn set(options: &mut GenerateOptions, name: &str, value: &Bound<PyAny>) -> PyResult<()> {
    let mut constrain = |constraint| match options.constraint.replace(constraint) {
        Some(_) => Err(PyValueError::new_err("an answer takes only one constraint")),
        None => Ok(()),
    };
    match name {
        "schema" => constrain(Constraint::JsonSchema(value.extract()?))?,
        "regex" => constrain(Constraint::Regex(value.extract()?))?,
        "choice" => constrain(Constraint::Choice(value.extract()?))?,
        "grammar" => constrain(Constraint::Grammar(value.extract()?))?,
        "max_tokens" => options.max_tokens = value.extract()?,
        "min_tokens" => options.min_tokens = value.extract()?,
        "temperature" => options.temperature = value.extract()?,
        "top_k" => options.top_k = value.extract()?,
        "top_p" => options.top_p = value.extract()?,
        "min_p" => options.min_p = value.extract()?,
        "presence_penalty" => options.presence_penalty = value.extract()?,
        "frequency_penalty" => options.frequency_penalty = value.extract()?,
        "repetition_penalty" => options.repetition_penalty = value.extract()?,
        "seed" => options.seed = value.extract()?,
        "stop" => options.stop = value.extract()?,
        "adapter" => options.adapter = value.extract()?,
        "logprobs" => options.logprobs = value.extract()?,
        "tools" => {
            let tools: Vec<(String, String, String)> = value.extract()?;
            options.tools = tools.into_iter().map(|it| Tool::new(it.0, it.1, it.2)).collect();
        }
        "tool_choice" => {
            options.tool_choice = match value.extract()? {
                "auto" => ToolChoice::Auto,
                "none" => ToolChoice::None,
                "required" => ToolChoice::Required,
                function => ToolChoice::Function(function.into()),
            }
        }
        "reasoning" => {
            options.reasoning = Some(match value.extract() {
                Ok(true) => Reasoning::On,
                Ok(false) => Reasoning::Off,
                Err(_) => Reasoning::Effort(value.extract()?),
            })
        }
        _ => return Err(PyTypeError::new_err("there is no such option")),
    }
    Ok(())
}

impl GivenMessage {
    fn read(self) -> PyResult<Message> {
        let mut message = match &*self.role {
            "system" | "developer" => Message::system(self.content),
            "user" => Message::user(self.content),
            "assistant" => Message::assistant(self.content).with_reasoning(self.reasoning),
            "tool" => Message::tool(self.call_id, self.content),
            role => {
                let problem =
                    format!("the role `{role}` is none of system, user, assistant and tool");
                return Err(PyValueError::new_err(problem));
            }
        };
        for picture in self.images {
            message = message.with_picture(picture.read().map_err(raise)?);
        }
        let calls = self.calls.into_iter().map(|it| ToolCall::new(it.0, it.1, it.2));
        Ok(calls.fold(message, Message::with_call))
    }
}

/// The lock is never held while waiting for the GIL.
#[pyclass(frozen)]
pub struct Answer(Mutex<quantmill::Answer<'static>>);

#[pymethods]
impl Answer {
    /// The next piece of text, or None at the end.
    fn read(&self, py: Python) -> PyResult<Option<String>> {
        loop {
            py.check_signals()?;
            let piece = py.detach(|| self.lock().next_within(SIGNAL_PERIOD));
            match piece.transpose().map_err(raise)? {
                Some(text) if text.is_empty() => {}
                piece => return Ok(piece),
            }
        }
    }

    fn stop(&self, py: Python) {
        py.detach(|| self.lock().stop());
    }

    fn text(&self) -> String {
        self.lock().text().into()
    }

    fn reasoning(&self) -> String {
        self.lock().reasoning().into()
    }

    fn ids(&self) -> Vec<u32> {
        self.lock().ids().into()
    }

    fn calls(&self) -> Vec<(String, String, String)> {
        self.lock().tool_calls().iter().cloned().map(|it| (it.id, it.name, it.arguments)).collect()
    }

    fn logprobs(&self) -> Vec<(f32, Vec<(u32, f32)>)> {
        self.lock().logprobs().iter().map(|it| (it.sampled, it.top.clone())).collect()
    }

    fn prompt_tokens(&self) -> usize {
        self.lock().prompt_tokens()
    }

    fn finish(&self) -> Option<&'static str> {
        self.lock().finish().map(|finish| if finish.is_cut_short() { "length" } else { "stop" })
    }
}

impl Answer {
    fn lock(&self) -> MutexGuard<'_, quantmill::Answer<'static>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
