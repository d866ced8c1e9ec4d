//! The thread of an embedder or a reranker.
//!
//! It works in rounds, and each round takes texts from all requests in turn. So small requests share
//! a step, and none waits for a large one to end.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use quantmill_engine::encoder::{Encoder, EncoderInput, EncoderSpec};
use quantmill_engine::is_device_lost;
use tokio::sync::oneshot;

use crate::error::{Error, Result};
use crate::health::Health;

pub type Rows = Vec<Vec<f32>>;

/// The handlers' side. The thread ends once this is gone.
pub struct EncoderWorker {
    pub spec: Arc<EncoderSpec>,
    pub health: Health,
    jobs: mpsc::Sender<Job>,
}

struct Job {
    inputs: Vec<EncoderInput>,
    /// How many of them have been put in a round.
    started: usize,
    rows: Rows,
    client: oneshot::Sender<Result<Rows>>,
}

impl EncoderWorker {
    pub fn start(encoder: Encoder) -> std::io::Result<(Self, JoinHandle<()>)> {
        let (spec, (jobs, inbox)) = (encoder.spec.clone(), mpsc::channel());
        let thread = std::thread::Builder::new().name("encoder".into());
        let health = Health::default();
        let worker = Self { spec, health: health.clone(), jobs };
        Ok((worker, thread.spawn(move || run(encoder, &inbox, &health))?))
    }

    /// The row of each input. Dropping the future cancels those that have not started.
    pub async fn rows(&self, inputs: Vec<EncoderInput>) -> Result<Rows> {
        self.health.check()?;
        let (client, rows) = oneshot::channel();
        _ = self.jobs.send(Job { inputs, started: 0, rows: vec![], client });
        rows.await.map_err(|_| Error::internal("the encoder has stopped"))?
    }
}

fn run(mut encoder: Encoder, inbox: &mpsc::Receiver<Job>, health: &Health) {
    let mut jobs = VecDeque::new();
    loop {
        if jobs.is_empty() {
            let Ok(job) = inbox.recv() else { return };
            jobs.push_back(job);
        }
        jobs.extend(inbox.try_iter());
        jobs.retain(|job: &Job| !job.client.is_closed());

        let round = pick_round(&mut jobs, encoder.busy_tokens());
        let inputs = Vec::from_iter(round.iter().map(|&(job, input)| &jobs[job].inputs[input]));
        let outcome = encoder.run(&inputs).map_err(|error| {
            if is_device_lost(encoder.device.as_ref(), &error) {
                health.lose(&error);
            }
            health.check().err().unwrap_or(Error::internal(error))
        });
        let outcome = outcome.map(|rows| {
            round.iter().zip(rows).for_each(|(&(job, _), row)| jobs[job].rows.push(row));
        });
        // Those that had no turn come first in the next round.
        jobs.rotate_left(round.last().map_or(0, |&(job, _)| job + 1));
        for job in std::mem::take(&mut jobs) {
            match &outcome {
                Err(error) if job.rows.len() < job.started => {
                    _ = job.client.send(Err(error.clone()))
                }
                _ if job.rows.len() == job.inputs.len() => _ = job.client.send(Ok(job.rows)),
                _ => jobs.push_back(job),
            }
        }
    }
}

/// Takes an input from each job in turn, while they fit in `budget` tokens, and at least one. Returns
/// the index of the job and of the input for each.
fn pick_round(jobs: &mut VecDeque<Job>, budget: usize) -> Vec<(usize, usize)> {
    let (mut round, mut tokens) = (vec![], 0);
    while jobs.iter().any(|job| job.started < job.inputs.len()) {
        for (index, job) in jobs.iter_mut().enumerate() {
            let Some(input) = job.inputs.get(job.started) else { continue };
            tokens += input.tokens();
            if tokens > budget && !round.is_empty() {
                return round;
            }
            round.push((index, job.started));
            job.started += 1;
        }
    }
    round
}
