//! The flags of every command, and what they lead to.

use std::path::{Path, PathBuf};

use crate::api::load_config;
use crate::model::{Config, Result, paths};

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every command", next_display_order = 900)]
pub struct Global {
    /// Print results and errors as JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// The daemon's socket [default: /run/cgpin/api/socket]
    #[arg(long, global = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// The state file, where no daemon runs [default: /run/cgpin/state]
    #[arg(long, global = true, value_name = "FILE")]
    pub state: Option<PathBuf>,
    /// The configuration, where no daemon runs [default: /etc/cgpin/cgpin.toml]
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

impl Global {
    pub const FLAGS_WITH_VALUES: [&str; 3] = ["--socket", "--state", "--config"];

    pub fn config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(paths::CONFIG))
    }

    /// The configuration file. Only the default one may be absent.
    pub fn read_config(&self) -> Result<Config> {
        load_config(self.config.as_deref()).map(Option::unwrap_or_default)
    }
}
