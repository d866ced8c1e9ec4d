//! Eight threads share one model, and its throughput is printed in tokens per second:
//! `cargo run --release -p quantmill --example threads -- MODEL DEVICE TOKENS ROUNDS`

use std::thread;
use std::time::Instant;

use quantmill::{Device, DeviceOptions, Message, Model};

const THREADS: usize = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, path, device, tokens, rounds] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: threads MODEL DEVICE TOKENS ROUNDS".into());
    };
    let mut options = DeviceOptions::default();
    options.nvrtc_roots.extend(std::env::var_os("QUANTMILL_NVRTC").map(Into::into));
    let model = Model::load(&Device::open_with(device, &options)?, path)?;
    // A GPU compiles its kernels in the first run.
    throughput(&model, 16, rounds.parse()?)?;
    println!("{:.1}", throughput(&model, tokens.parse()?, rounds.parse()?)?);
    Ok(())
}

/// Each thread asks for `rounds` answers of this many tokens, to a fresh prompt each time.
fn throughput(model: &Model, tokens: usize, rounds: usize) -> quantmill::Result<f64> {
    let mut options = model.default_options();
    (options.min_tokens, options.max_tokens) = (tokens, Some(tokens));
    (options.temperature, options.top_k, options.top_p, options.min_p) = (0.8, 40, 0.95, 0.05);
    let ask = |_| {
        let prompt = String::from_iter((0..16).map(|_| fastrand::lowercase()));
        Ok(model.chat(&[Message::user(prompt)], &options)?.wait()?.ids().len())
    };
    let start = Instant::now();
    let generated: quantmill::Result<usize> = thread::scope(|scope| {
        let threads = [(); THREADS].map(|()| scope.spawn(|| (0..rounds).map(ask).sum()));
        let join = |thread: thread::ScopedJoinHandle<_>| -> quantmill::Result<usize> {
            thread.join().expect("no thread panics")
        };
        threads.into_iter().map(join).sum()
    });
    Ok(generated? as f64 / start.elapsed().as_secs_f64())
}
