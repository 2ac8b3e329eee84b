//! Fits a line, with the root in command: it alone steps the optimiser.
//!
//! For each batch the root broadcasts its parameters, and the ranks' gradients, weighted by how
//! many examples each had, are reduced to it.
//!
//! Run it with `tightknit run --gpus 4 -- <this program>`.

use serde::{Deserialize, Serialize};
use tightknit_collectives::{Buffer, Clique, Commands, Error, JoinOptions, ReduceOp};

const PARAMETERS: usize = 4;
const TRUE_PARAMETERS: [f32; PARAMETERS] = [2.0, -3.0, 0.5, 1.0];
const BATCHES_PER_EPOCH: usize = 10;
const LEARNING_RATE: f32 = 0.3;
const TARGET_LOSS: f32 = 1e-6;
const MAX_EPOCHS: usize = 100;

// The ranks sum one array: the gradient, then the loss, then the number of examples.
const LOSS: usize = PARAMETERS;
const EXAMPLES: usize = PARAMETERS + 1;
const SUMS: usize = PARAMETERS + 2;

#[derive(Serialize, Deserialize)]
enum Command {
    Train,
    Validate,
    Stop,
}

struct Worker {
    clique: Clique,
    rng: fastrand::Rng,
    parameters: Buffer<f32>,
    sums: Buffer<f32>,
}

impl Worker {
    fn new(mut clique: Clique) -> Result<Self, Error> {
        let rng = fastrand::Rng::with_seed(clique.rank() as u64);
        let parameters = clique.buffer(&[0.0; PARAMETERS])?;
        let sums = clique.buffer(&[0.0; SUMS])?;
        Ok(Self { clique, rng, parameters, sums })
    }

    /// Returns the mean loss of the last batch, which only the root has for all ranks.
    fn execute(&mut self, command: &Command) -> Result<f32, Error> {
        match command {
            Command::Train => {
                let mut loss = 0.0;
                for _ in 0..BATCHES_PER_EPOCH {
                    loss = self.run_batch(LEARNING_RATE)?;
                }
                Ok(loss)
            }
            Command::Validate => self.run_batch(0.0),
            Command::Stop => Ok(0.0),
        }
    }

    fn run_batch(&mut self, learning_rate: f32) -> Result<f32, Error> {
        self.clique.broadcast(&mut self.parameters, 0)?;
        let mut parameters = self.clique.read(&self.parameters)?;

        let own_sums = self.sum_over_examples(&parameters);
        self.clique.write(&mut self.sums, &own_sums)?;
        self.clique.reduce(&mut self.sums, ReduceOp::Sum, 0)?;
        let sums = self.clique.read(&self.sums)?;

        if self.clique.rank() == 0 {
            for (parameter, gradient) in parameters.iter_mut().zip(&sums) {
                *parameter -= learning_rate * gradient / sums[EXAMPLES];
            }
            self.clique.write(&mut self.parameters, &parameters)?;
        }
        Ok(sums[LOSS] / sums[EXAMPLES])
    }

    /// Draws a batch of examples. The ranks have batches of different sizes.
    fn sum_over_examples(&mut self, parameters: &[f32]) -> [f32; SUMS] {
        let mut sums = [0.0; SUMS];
        for _ in 0..8 + self.clique.rank() {
            let mut random = || self.rng.f32() * 2.0 - 1.0;
            let features = [random(), random(), random(), 1.0];
            let residual = predict(parameters, &features) - predict(&TRUE_PARAMETERS, &features);
            for (gradient, feature) in sums.iter_mut().zip(features) {
                *gradient += 2.0 * residual * feature;
            }
            sums[LOSS] += residual * residual;
            sums[EXAMPLES] += 1.0;
        }
        sums
    }
}

fn predict(parameters: &[f32], features: &[f32]) -> f32 {
    features.iter().zip(parameters).map(|(feature, parameter)| feature * parameter).sum()
}

/// The root's part: it sends each command, and executes it too.
fn lead(worker: &mut Worker, commands: &mut Commands<Command>) -> Result<(), Error> {
    println!("{}", worker.clique);
    for epoch in 1..=MAX_EPOCHS {
        commands.send(&Command::Train)?;
        worker.execute(&Command::Train)?;
        commands.send(&Command::Validate)?;
        let loss = worker.execute(&Command::Validate)?;
        println!("epoch {epoch}: validation loss {loss:.2e}");
        if loss < TARGET_LOSS {
            break;
        }
    }
    commands.send(&Command::Stop)?;
    println!("parameters {:.2?}", worker.clique.read(&worker.parameters)?);
    Ok(())
}

/// Every other rank's part.
fn follow(worker: &mut Worker, commands: &mut Commands<Command>) -> Result<(), Error> {
    loop {
        match commands.receive()? {
            Command::Stop => return Ok(()),
            command => worker.execute(&command)?,
        };
    }
}

fn train() -> Result<(), Error> {
    let clique = Clique::join(&JoinOptions::from_env()?)?;
    let mut commands = clique.commands::<Command>()?;
    let mut worker = Worker::new(clique)?;
    if worker.clique.rank() == 0 {
        lead(&mut worker, &mut commands)
    } else {
        follow(&mut worker, &mut commands)
    }
}

fn main() {
    if let Err(error) = train() {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
