//! Fits a line, with the root in command: it alone steps the optimiser.
//!
//! For each batch the root broadcasts its parameters, and the ranks' gradients, weighted by how many
//! examples each had, are reduced to it. Run it with `tightknit run --gpus 4 -- <this program>`.

use serde::{Deserialize, Serialize};
use tightknit_collectives::{Buffer, Clique, Error, JoinOptions, ReduceOp};

const TRUE_PARAMETERS: [f32; 4] = [2.0, -3.0, 0.5, 1.0];
const BATCHES_AN_EPOCH: usize = 10;
const LEARNING_RATE: f32 = 0.3;
const GOAL: f32 = 1e-6;
const MAX_EPOCHS: usize = 100;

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
    /// The gradient, the loss and the number of examples.
    sums: Buffer<f32>,
}

impl Worker {
    /// Returns the mean loss of the last batch, which only the root has for all ranks.
    fn obey(&mut self, command: &Command) -> Result<f32, Error> {
        match command {
            Command::Train => (0..BATCHES_AN_EPOCH).try_fold(0.0, |_, _| self.batch(LEARNING_RATE)),
            Command::Validate => self.batch(0.0),
            Command::Stop => Ok(0.0),
        }
    }

    fn batch(&mut self, learning_rate: f32) -> Result<f32, Error> {
        let Self { clique, rng, .. } = self;
        clique.broadcast(&mut self.parameters, 0)?;
        let mut parameters = clique.read(&self.parameters)?;
        let mut sums = [0.0; 6];
        // The ranks have batches of different sizes.
        for _ in 0..8 + clique.rank() {
            let features =
                [rng.f32() * 2.0 - 1.0, rng.f32() * 2.0 - 1.0, rng.f32() * 2.0 - 1.0, 1.0];
            let predict = |parameters: &[f32]| {
                features.iter().zip(parameters).map(|(x, p)| x * p).sum::<f32>()
            };
            let miss = predict(&parameters) - predict(&TRUE_PARAMETERS);
            let terms = features.map(|x| 2.0 * miss * x).into_iter().chain([miss * miss, 1.0]);
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
        clique.write(&mut self.sums, &sums)?;
        clique.reduce(&mut self.sums, ReduceOp::Sum, 0)?;
        let sums = clique.read(&self.sums)?;
        let (loss, examples) = (sums[4], sums[5]);
        if clique.rank() == 0 {
            parameters
                .iter_mut()
                .zip(sums)
                .for_each(|(parameter, sum)| *parameter -= learning_rate * sum / examples);
            clique.write(&mut self.parameters, &parameters)?;
        }
        Ok(loss / examples)
    }
}

fn train() -> Result<(), Error> {
    let mut clique = Clique::join(&JoinOptions::from_env()?)?;
    let mut commands = clique.commands::<Command>()?;
    let (parameters, sums) = (clique.buffer(&[0.0; 4])?, clique.buffer(&[0.0; 6])?);
    let mut worker =
        Worker { rng: fastrand::Rng::with_seed(clique.rank() as u64), clique, parameters, sums };
    if worker.clique.rank() > 0 {
        while let command @ (Command::Train | Command::Validate) = commands.receive()? {
            worker.obey(&command)?;
        }
        return Ok(());
    }
    println!("{}", worker.clique);
    let mut order = |command| commands.send(&command).and_then(|()| worker.obey(&command));
    for epoch in 1..=MAX_EPOCHS {
        order(Command::Train)?;
        let loss = order(Command::Validate)?;
        println!("epoch {epoch}: validation loss {loss:.2e}");
        if loss < GOAL {
            break;
        }
    }
    order(Command::Stop)?;
    println!("parameters {:.2?}", worker.clique.read(&worker.parameters)?);
    Ok(())
}

fn main() {
    if let Err(error) = train() {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
