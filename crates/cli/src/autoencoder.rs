//! Finds an autoencoder, and loads it on a device that has room.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use quantmill::internal::engine::images::Runner;
use quantmill::internal::engine::{Bytes, Error};
use quantmill::internal::graph::Device;
use quantmill::internal::models::autoencoder::{Autoencoder, AutoencoderFiles, Direction};

use crate::hub::{self, Need};
use crate::{Common, WrongUsage};

pub fn open(name: &str) -> Result<Autoencoder> {
    read(&hub::resolve(name, Need::Autoencoder)?)
}

pub fn read(path: &Path) -> Result<Autoencoder> {
    Ok(Autoencoder::read(AutoencoderFiles::open(path)?)?)
}

impl Common {
    /// Opens a device with room for the weights of the encoder or the decoder, one at a time. The
    /// runner fits images into whatever memory is left.
    pub fn device_for_autoencoder(
        &self,
        model: &Autoencoder,
        directions: &[Direction],
    ) -> Result<Arc<dyn Device>> {
        ensure!(self.load.quant.is_none(), WrongUsage("an autoencoder takes no --quant".into()));
        directions.iter().try_for_each(|&direction| model.check(direction))?;
        let needed = Bytes(directions.iter().map(|&it| model.weight_bytes(it)).max().unwrap_or(0));
        self.device.open(|device| {
            let bounds = [self.load.memory, device.free_memory()];
            Ok(Error::check_room("the weights need", needed, bounds, device.as_ref())?)
        })
    }

    pub fn runner(
        &self,
        model: &Autoencoder,
        direction: Direction,
        device: &Arc<dyn Device>,
    ) -> Result<Runner> {
        let network = model.load(direction, Arc::clone(device), self.load.precision)?;
        Ok(Runner::new(network, self.load.memory))
    }
}
