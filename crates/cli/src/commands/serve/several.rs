//! Several models on one device: how they divide its memory, and how each is loaded on demand.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use quantmill::DeviceOptions;
use quantmill::internal;
use quantmill::internal::backends::{self, DeviceId};
use quantmill::internal::engine::drawing::{
    DrawJob, DrawRequest, MAX_TEXT_ROWS, Pipeline, Planner,
};
use quantmill::internal::engine::encoder::EncoderBuilder;
use quantmill::internal::engine::{Error, memory_budget};
use quantmill::internal::graph::Device;
use quantmill::internal::models::encoder::is_encoder;
use quantmill_server::{Kind, Loaded, Offer, Resident};

use super::language::Language;
use super::{Args, Opened};
use crate::output::{note, warn};
use crate::{Common, WrongUsage, progress};

/// A model that is still in its files.
enum Candidate {
    Language(Box<Language>),
    Encoder(Box<EncoderBuilder>),
    /// With a job of the default size, which it must have room for.
    Diffusion(Planner, Box<DrawJob>),
}

/// The device that all models share, and their bounds on it in bytes.
#[derive(Clone)]
struct Site {
    id: DeviceId,
    options: DeviceOptions,
    /// `--memory`
    limit: Option<usize>,
    /// For all models together.
    budget: usize,
    /// For one language model or diffusion model, which would otherwise take all that there is.
    share: usize,
}

/// Loads the models that fit together, and leaves the others to be loaded on demand.
pub fn offers(
    args: &Args,
    common: &Common,
    opened: Vec<Opened>,
    diffusion: Vec<(PathBuf, String)>,
) -> Result<Vec<Offer>> {
    ensure!(
        !common.device.is_list(),
        WrongUsage("only one language model alone takes several devices".into())
    );
    let first_language = opened.iter().position(|it| !is_encoder(&it.files));
    ensure!(
        first_language.is_some()
            || (args.adaptations.is_empty() || !diffusion.is_empty()) && args.template.is_none(),
        WrongUsage("--lora, --skill and --template need a language model".into())
    );
    let mut candidates = vec![];
    for (index, opened) in opened.into_iter().enumerate() {
        let name = opened.name.clone();
        let candidate = if is_encoder(&opened.files) {
            let ctx = args.ctx.filter(|_| first_language.is_none());
            let builder = internal::encoder_builder(&opened.files, &common.load.for_encoder(ctx));
            let builder = builder.inspect(|it| warn(&it.warnings));
            builder.map(|it| Candidate::Encoder(it.into())).map_err(Into::into)
        } else {
            let language = Language::new(args, common, opened, Some(index) == first_language);
            language.map(|it| Candidate::Language(it.into()))
        };
        candidates.push((index, candidate.with_context(|| format!("cannot serve {name}"))?, name));
    }
    for (source, name) in diffusion {
        let loras =
            first_language.map_or_else(|| args.adaptations.for_diffusion(), |_| Ok(vec![]))?;
        let planner = internal::planner(&source, &args.parts.options(loras, &common.load));
        let planner = planner.with_context(|| format!("cannot serve {name}"))?;
        let job = planner.plan(&DrawRequest::default())?.into();
        candidates.push((candidates.len(), Candidate::Diffusion(planner, job), name));
    }
    let site = Site::choose(common, &Vec::from_iter(candidates.iter().map(|it| &it.1)))?;

    // The first language model is placed first, because its adapters' names are known only once it
    // is loaded. The encoders come next.
    candidates.sort_by_key(|(index, candidate, _)| {
        (
            Some(*index) != first_language,
            matches!(candidate.kind(), Kind::Language | Kind::Diffusion),
        )
    });
    let (mut offers, mut taken) = (vec![], 0);
    for (index, mut candidate, name) in candidates {
        let resident =
            candidate.load(&site, taken).with_context(|| format!("cannot load {name}"))?;
        match &resident {
            Some(resident) => taken += resident.bytes,
            None => {
                note(format_args!("{name} does not fit beside the others, and is loaded on demand"))
            }
        }
        let names = match resident.as_ref().map(|it| &it.model) {
            Some(Loaded::Language(model)) => model.names().into_iter().map(|it| it.0).collect(),
            _ => vec![name],
        };
        let context = resident.as_ref().map_or(candidate.context(), |it| it.model.context());
        let (kind, site) = (candidate.kind(), site.clone());
        let loader =
            move |taken| candidate.load(&site, taken).map_err(|error| format!("{error:#}"));
        offers.push((index, Offer { names, kind, context, resident, loader: Box::new(loader) }));
    }
    offers.sort_by_key(|(index, _)| *index);
    Ok(offers.into_iter().map(|(_, offer)| offer).collect())
}

impl Site {
    /// Takes the fastest device on which each model fits alone.
    fn choose(common: &Common, candidates: &[&Candidate]) -> Result<Self> {
        let limit = common.load.memory;
        let fits = |device: &_| candidates.iter().try_for_each(|it| it.check_fits(device, limit));
        let device = internal::choose_one(&common.device.open_one()?, &progress::observer(), fits)?;
        let budget = limit.or(memory_budget(device.as_ref())).unwrap_or(usize::MAX);
        let (mut left, mut languages) = (budget, 0);
        for candidate in candidates {
            match candidate {
                Candidate::Language(_) | Candidate::Diffusion(..) => languages += 1,
                Candidate::Encoder(it) => left = left.saturating_sub(it.memory(device.as_ref())?.0),
            }
        }
        let (id, options) = (device.caps().id.parse()?, common.device.options());
        Ok(Self { id, options, limit, budget, share: left / languages.max(1) })
    }

    /// The limits to try in turn for a model, while others take `taken` bytes. A model that is alone
    /// may at last have what it would get on a server of its own.
    fn limits(&self, wanted: usize, taken: usize) -> impl Iterator<Item = Option<usize>> {
        let room = self.budget.saturating_sub(taken);
        let is_known = self.budget < usize::MAX;
        let shared = [wanted.min(room), room].map(|limit| is_known.then_some(limit));
        shared.into_iter().chain((taken == 0).then_some(self.limit))
    }
}

impl Candidate {
    fn kind(&self) -> Kind {
        match self {
            Self::Language(_) => Kind::Language,
            Self::Encoder(builder) if builder.spec.is_reranker() => Kind::Reranker,
            Self::Encoder(_) => Kind::Embedder,
            Self::Diffusion(..) => Kind::Diffusion,
        }
    }

    fn context(&self) -> usize {
        match self {
            Self::Language(language) => language.config.context,
            Self::Encoder(builder) => builder.spec.context,
            Self::Diffusion(..) => MAX_TEXT_ROWS,
        }
    }

    fn check_fits(&self, shared: &Arc<dyn Device>, limit: Option<usize>) -> quantmill::Result<()> {
        let device = shared.as_ref();
        match self {
            Self::Diffusion(planner, job) => {
                Ok(Pipeline::new(planner.clone(), shared.clone(), limit).check_fits(job)?)
            }
            Self::Language(it) => Ok(it.builder.check_fits(&it.config, device)?),
            Self::Encoder(builder) => Ok(builder.check_fits(device, limit)?),
        }
    }

    /// Each model opens the device for itself, so that their threads share no queue.
    fn load(&mut self, site: &Site, taken: usize) -> Result<Option<Resident>> {
        let device: Arc<dyn Device> = backends::open(site.id, &site.options)?;
        match self {
            Self::Language(language) => {
                for limit in site.limits(site.share, taken) {
                    language.builder.memory_limit = limit;
                    let Language { builder, config, .. } = &**language;
                    let placement = match builder.place(&[*config], std::slice::from_ref(&device)) {
                        Err(Error::DoesNotFit { .. }) => continue,
                        placement => placement?,
                    };
                    let observer = progress::observer();
                    let built = builder
                        .build_placed(placement, internal::load_progress(builder, &observer))?;
                    let bytes = built.memory.total().0;
                    let model = Loaded::Language(Box::new(language.finish(built)?));
                    return Ok(Some(Resident { model, bytes }));
                }
                Ok(None)
            }
            Self::Diffusion(planner, job) => {
                for limit in site.limits(site.share, taken) {
                    let mut pipeline = Pipeline::new(planner.clone(), device.clone(), limit);
                    if pipeline.check_fits(job).is_ok() {
                        pipeline.load(job)?;
                        let (model, bytes) =
                            (Loaded::Diffusion(pipeline.into()), limit.unwrap_or(0));
                        return Ok(Some(Resident { model, bytes }));
                    }
                }
                Ok(None)
            }
            Self::Encoder(builder) => {
                let bytes = builder.memory(device.as_ref())?.0;
                let fits = |limit| builder.check_fits(device.as_ref(), limit).is_ok();
                if !site.limits(bytes, taken).any(fits) {
                    return Ok(None);
                }
                let mut encoder = builder.build(&device)?;
                encoder.warm_up()?;
                Ok(Some(Resident { model: Loaded::Encoder(encoder), bytes }))
            }
        }
    }
}
