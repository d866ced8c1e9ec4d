//! The description of a language model, an embedder or a reranker.

use anyhow::{Result, ensure};
use quantmill_engine::{Bytes, Draft, EngineBuilder, EngineConfig, MemoryEstimate, Placement};
use quantmill_files::ModelFiles;
use quantmill_graph::{Device as _, Heads, Oracle};
use quantmill_models::vision::has_tower;
use quantmill_models::{Architecture, Blueprint, Head, Parameter, Parameters};
use quantmill_quant::{Encoding, Planes};
use serde_json::{Value, json};

use super::Findings;
use crate::{Device, EncoderOptions, ModelOptions, Observer, Progress};

impl Findings {
    pub(super) fn language_model(
        &mut self,
        files: ModelFiles,
        device: Option<&Device>,
        options: &ModelOptions,
        verifies: bool,
    ) -> Result<()> {
        let (lines, json) = (&mut self.facts, &mut self.json);
        let verify = |parameters: &Parameters| verify(parameters, &options.observer);
        let mut builder = options.bare_builder(files)?;
        let warning = builder.find_drafter(Draft::Auto, Vec::new)?;
        builder.warnings.extend(warning);
        let config = EngineConfig { draft: Draft::Off, ..options.config(&builder, Head::Sample) };
        let context = config.context;
        let placement =
            device.map(|device| device.place(&builder, &[config], &Observer::default()));
        let EngineBuilder { files, blueprint, warnings, .. } = builder;
        self.warnings = warnings;
        let skills = files.skills();
        let mut caps = Oracle::default().caps().clone();
        (caps.max_tensor_bytes, caps.max_cache_bytes) = (usize::MAX, usize::MAX);
        let memory = config.estimate_memory(&blueprint, &caps)?;

        lines.extend(describe(&blueprint));
        if let Some(drafter) = &blueprint.drafter {
            lines.push(("drafter", format!("an MTP block of {}", Bytes(drafter.weight_bytes()?))));
        }
        lines
            .extend(has_tower(&files).then(|| ("pictures", "through its own vision tower".into())));
        lines.push(("memory", format!("{memory} for {context} tokens")));
        lines.extend(placement.as_ref().map(|placement| match placement {
            Ok(placement) => ("placement", placement.to_string()),
            Err(error) => ("placement", format!("none: {error}")),
        }));
        json["placement"] = placement.and_then(Result::ok).map(|it| shares(&it, memory)).into();
        lines.extend((!skills.is_empty()).then(|| ("skills", skills.join(", "))));
        if verifies {
            verify(&blueprint.parameters)?;
            blueprint.drafter.iter().try_for_each(|drafter| verify(&drafter.model.parameters))?;
            for &id in &skills {
                verify(&blueprint.changes_in(Blueprint::read(&files, Some(id))?)?)?;
            }
            let hashes =
                if matches!(files, ModelFiles::Cmf(_)) { "all hashes match, and " } else { "" };
            lines.push(("verified", format!("{hashes}all numbers and scales are finite")));
        }
        extend(json, &blueprint.architecture, context, memory);
        json["drafter"] = blueprint.drafter.as_ref().map(|_| "mtp").into();
        json["skills"] = skills.into();
        Ok(())
    }

    pub(super) fn encoder(
        &mut self,
        files: &ModelFiles,
        options: &ModelOptions,
        verifies: bool,
    ) -> Result<()> {
        let (lines, json) = (&mut self.facts, &mut self.json);
        let (context, precision, recipe) =
            (options.context, options.precision, options.any_recipe()?);
        let builder =
            EncoderOptions { context, precision, recipe, ..Default::default() }.builder(files)?;
        self.warnings.extend_from_slice(&builder.warnings);
        let (blueprint, model) = (&builder.blueprint, &builder.blueprint.model.architecture);
        let kind = if blueprint.stages.scoring.is_some() { "reranker" } else { "embedder" };
        let pooling = format!("{:?}", blueprint.stages.pooling).to_lowercase();
        let (context, memory) = (builder.spec.context, builder.memory(&Oracle::default())?);
        let dimensions = blueprint.stages.scoring.is_none().then(|| builder.spec.dimensions());
        lines.extend([
            ("architecture", format!("{} {kind}", model.name)),
            ("layers", format!("{}, {} wide", model.layers(), model.hidden())),
            ("vocabulary", blueprint.vocabulary().to_string()),
            ("context", model.context.to_string()),
            ("pooling", pooling.clone()),
        ]);
        lines.extend(dimensions.map(|count| ("dimensions", count.to_string())));
        lines.push(("memory", format!("{memory} for texts of up to {context} tokens")));
        if verifies {
            verify(&blueprint.model.parameters, &options.observer)?;
            lines.push(("verified", "all numbers and scales are finite".into()));
        }
        json["architecture"] = model.name.into();
        json["kind"] = kind.into();
        json["layers"] = model.layers().into();
        json["hidden"] = model.hidden().into();
        json["vocabulary"] = blueprint.vocabulary().into();
        json["context"] = model.context.into();
        json["pooling"] = pooling.into();
        json["dimensions"] = dimensions.into();
        json["memory"] = json!({ "context": context, "total_bytes": memory.0 });
        Ok(())
    }
}

fn shares(placement: &Placement, memory: MemoryEstimate) -> Value {
    let share = |device, holds, bytes| json!({ "device": device, "holds": holds, "bytes": bytes });
    match &placement.shares[..] {
        [] => json!([share(&placement.device.caps().id, "everything", memory.total().0)]),
        all => all.iter().map(|it| share(&it.device, &it.contents, it.bytes)).collect(),
    }
}

fn describe(blueprint: &Blueprint) -> Vec<(&'static str, String)> {
    let model = &blueprint.architecture;
    let head = if blueprint.parameters.tied { "tied" } else { "separate" };
    let mut heads: Vec<String> = vec![];
    for Heads { query, key_value, dim } in model.attention_layers().map(|layer| layer.heads) {
        let kind = format!("{query} query, {key_value} key, {dim} wide");
        heads.extend(Some(kind).filter(|kind| !heads.contains(kind)));
    }
    let body = model.body();
    let (recurrent, slot) = (body.recurrent_states().count(), Bytes(body.slot_bytes()));
    let sharing = body.attention_ops().count() - body.kv_cache_owners().count();
    let sliding = model.attention_layers().filter(|layer| layer.window.is_some()).count();
    let lines = [
        ("architecture", Some(model.name.into())),
        ("layers", Some(format!("{}, {} wide", model.layers(), model.hidden()))),
        ("heads", (!heads.is_empty()).then(|| heads.join("; "))),
        ("vocabulary", Some(format!("{}, {head} head", model.vocabulary()))),
        ("context", Some(model.context.to_string())),
        ("window", model.window().map(|window| format!("{window} in {sliding} layers"))),
        ("shared KV", (sharing > 0).then(|| format!("{sharing} layers"))),
        ("recurrent", (recurrent > 0).then(|| format!("{recurrent} layers, {slot} a sequence"))),
        ("experts", model.experts().map(|(count, top_k)| format!("{top_k} of {count}"))),
    ];
    lines.into_iter().filter_map(|(label, fact)| Some((label, fact?))).collect()
}

fn extend(json: &mut Value, model: &Architecture, context: usize, memory: MemoryEstimate) {
    json["architecture"] = model.name.into();
    json["layers"] = model.layers().into();
    json["hidden"] = model.hidden().into();
    json["vocabulary"] = model.vocabulary().into();
    json["context"] = model.context.into();
    json["window"] = model.window().into();
    json["experts"] = model.experts().map(|(count, _)| count).into();
    json["experts_used"] = model.experts().map(|(_, top_k)| top_k).into();
    json["memory"] = json!({
        "context": context,
        "weights_bytes": memory.weights.0,
        "cache_bytes": memory.kv_cache.0,
        "state_bytes": memory.state.0,
        "scratch_bytes": memory.scratch.0,
    });
}

fn verify(parameters: &Parameters, observer: &Observer) -> Result<()> {
    for Parameter { stored, .. } in &parameters.list {
        observer.tell(Progress::Verifying(&stored.name))?;
        let (packed, shape) = (stored.read()?, stored.shape);
        let (mut planes, mut floats) = (Planes::default(), vec![]);
        for row in 0..shape.stack * shape.rows {
            if let Encoding::Float(_) = stored.format.layout().encoding {
                floats.resize(shape.columns, 0.0);
                packed.decode_row(row, &mut floats);
            } else {
                packed.split_row(row, &mut planes);
            }
            let mut numbers = floats.iter().chain(&planes.scales).chain(&planes.offsets);
            ensure!(
                numbers.all(|number| number.is_finite()),
                "row {row} of tensor `{}` has a number that is not finite; fetch the model again",
                stored.name
            );
        }
        stored.release();
    }
    Ok(())
}
