//! Shares compiled kernels between profiles, features and checkouts.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io, process};

use crate::Result;

const SETTING: &str = "CONVOKE_KERNEL_CACHE";

pub struct Cache {
    folder: Option<PathBuf>,
    sources: PathBuf,
}

impl Cache {
    /// A cache of what is built from the folder `sources`. Unless the user asks, it keeps nothing.
    pub fn from_env(sources: &Path) -> Result<Self> {
        let folder = env::var_os(SETTING).filter(|folder| !folder.is_empty()).map(PathBuf::from);
        if let Some(folder) = &folder {
            fs::create_dir_all(folder)
                .map_err(|error| format!("{SETTING}: cannot use {}: {error}", folder.display()))?;
        }
        Ok(Self { folder, sources: sources.to_owned() })
    }

    /// Makes `output` from an earlier build with this recipe and these sources, or else by `build`.
    pub fn provide(&self, recipe: &str, output: &Path, build: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(folder) = &self.folder else { return build() };
        let key = self.key(recipe)?;
        let entry = folder.join(&key);
        if fs::copy(&entry, output).is_ok() {
            return Ok(());
        }
        build()?;
        // Sources edited during the build must not leave their output under the old key.
        if self.key(recipe)? == key
            && let Err(error) = publish(output, &entry)
        {
            println!("cargo::warning={SETTING}: cannot write {}: {error}", entry.display());
        }
        Ok(())
    }

    fn key(&self, recipe: &str) -> io::Result<String> {
        let mut hasher = DefaultHasher::new();
        recipe.hash(&mut hasher);
        hash_tree(&self.sources, &mut hasher)?;
        Ok(format!("{:016x}", hasher.finish()))
    }
}

/// Copies in a way that never shows another build half a file.
fn publish(output: &Path, entry: &Path) -> io::Result<()> {
    let partial = entry.with_extension(process::id().to_string());
    fs::copy(output, &partial)?;
    fs::rename(partial, entry)
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    path.hash(hasher);
    if path.is_file() {
        fs::read(path)?.hash(hasher);
    } else if path.is_dir() {
        let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
        let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
        entries.sort();
        entries.iter().try_for_each(|entry| hash_tree(entry, hasher))?;
    }
    Ok(())
}
