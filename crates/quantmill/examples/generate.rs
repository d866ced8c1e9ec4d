//! Streams a reply: `cargo run --release -p quantmill --example generate -- MODEL "A question"`

use std::io::Write;

use quantmill::{Device, Message, Model};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let (path, question) = args.next().zip(args.next()).ok_or("usage: generate MODEL QUESTION")?;
    let device = Device::open("auto")?;
    eprintln!("using {device:?}");
    let model = Model::load(&device, path)?;
    for piece in model.chat(&[Message::user(question)], &model.default_options())? {
        print!("{}", piece?);
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
