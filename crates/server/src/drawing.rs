//! The way of a request to a diffusion model, whose thread draws one request at a time.

use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use quantmill_engine::drawing::{DrawJob, Pipeline, Planner, to_rgb};
use quantmill_engine::is_device_lost;
use quantmill_pictures::image::RgbImage;
use tokio::sync::{Semaphore, oneshot};

use crate::api::images::{Form, Order};
use crate::app::{App, Phase};
use crate::error::{Error, Result, json_response};
use crate::guard::Client;
use crate::health::Health;
use crate::models::Running;
use crate::offer::Kind;

/// One permit for each edit that may be in hand. Their images take far more memory than a prompt.
static EDITS: Semaphore = Semaphore::const_new(16);

/// The handlers' side. The thread ends once this is gone.
pub struct DrawingWorker {
    pub health: Health,
    planner: Planner,
    tasks: mpsc::Sender<Task>,
}

struct Task {
    job: Arc<DrawJob>,
    seeds: Vec<u64>,
    client: oneshot::Sender<Result<Vec<RgbImage>>>,
}

impl DrawingWorker {
    pub fn start(mut pipeline: Pipeline) -> std::io::Result<(Self, JoinHandle<()>)> {
        let (planner, (tasks, inbox)) = (pipeline.planner().clone(), mpsc::channel::<Task>());
        let health = Health::default();
        let worker = Self { health: health.clone(), planner, tasks };
        let run = move || {
            for task in inbox.iter().filter(|task| !task.client.is_closed()) {
                let pictures = task.draw(&mut pipeline).map_err(|error| match error {
                    quantmill_engine::Error::PartDoesNotFit { .. } => {
                        Error::in_field("size", error)
                    }
                    _ if is_device_lost(pipeline.device(), &error) => {
                        health.lose(&error);
                        health.check().err().unwrap_or(error.into())
                    }
                    _ => error.into(),
                });
                _ = task.client.send(pictures);
            }
        };
        Ok((worker, std::thread::Builder::new().name("drawing".into()).spawn(run)?))
    }

    /// A picture for each seed. Dropping the future cancels them after the current step.
    async fn pictures(&self, job: Arc<DrawJob>, seeds: Vec<u64>) -> Result<Vec<RgbImage>> {
        self.health.check()?;
        let (client, pictures) = oneshot::channel();
        _ = self.tasks.send(Task { job, seeds, client });
        pictures.await.map_err(|_| Error::internal("the diffusion model has stopped"))?
    }
}

impl Task {
    fn draw(&self, pipeline: &mut Pipeline) -> quantmill_engine::Result<Vec<RgbImage>> {
        let observer = &mut |_| match self.client.is_closed() {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        };
        let conditioning = pipeline.condition(&self.job, observer)?;
        let picture = |&seed: &u64| {
            let latents = pipeline.denoise(&conditioning, seed, observer)?;
            to_rgb(&pipeline.decode(&latents)?)
        };
        self.seeds.iter().map(picture).collect()
    }
}

/// `/v1/images/generations`
pub async fn generate(app: Arc<App>, client: Client, body: Body) -> Result<Response> {
    let form = Form { fields: app.read_body(body).await?, ..Form::default() };
    respond(&app, client, form).await
}

/// `/v1/images/edits`
pub async fn edit(
    app: Arc<App>,
    client: Client,
    headers: HeaderMap,
    body: Body,
) -> Result<Response> {
    let _permit = EDITS.try_acquire().map_err(|_| {
        let message = "the server has as many edits in hand as it takes; try again";
        Error::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("queue_full")
    })?;
    let form = app.in_time(Form::read(&headers, body)).await?;
    respond(&app, client, form).await
}

async fn respond(app: &App, client: Client, form: Form) -> Result<Response> {
    let _place = app.take_places(1, &client.connection)?;
    tokio::select! {
        response = answer(app, client, form) => response.map(json_response),
        () = app.reached(Phase::Overdue) => Err(Error::shutting_down()),
    }
}

async fn answer(app: &App, Client { record, .. }: Client, form: Form) -> Result<String> {
    let (fields, index) = app.choose_model(form.fields, Kind::Diffusion).await?;
    let model = app.models.entries[index].names[0].clone();
    record.facts().model = Some(model.clone());
    let worker = app.models.lease(index, Running::drawing).await?;
    let (planner, form) = (worker.planner.clone(), Form { fields, ..form });
    let order = app.prepare(move || Order::parse(&form, &planner, &record)).await?;
    let pictures = worker.pictures(order.job.clone(), order.seeds.clone()).await?;
    drop(worker);
    app.prepare(move || order.response(&pictures, &model)).await
}
