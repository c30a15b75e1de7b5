//! Every option, and where its value comes from.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use itertools::Itertools;

use crate::mlx::{Backend, Device, memory::Limit};

/// The host turns provider options into session config with this prefix.
const PROVIDER_PREFIX: &str = "ep.mlxexecutionprovider.";
const SESSION_PREFIX: &str = "ep.mlx.";
const ENVIRONMENT_PREFIX: &str = "ONNXRUNTIME_EP_MLX_";

/// The float types that a model is computed in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Precision {
    #[default]
    Model,
    /// Half-precision values are float32.
    Float32,
    /// Float32 products and convolutions are float16.
    Float16,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    /// The budgets that were asked for, in bytes.
    pub budgets: Vec<(Limit, usize)>,
    /// `None` takes the GPU if there is one.
    pub device: Option<Device>,
    pub never_compiles: bool,
    /// Whether partitions with too little work are left to the next provider.
    pub only_worthwhile: bool,
    pub precision: Precision,
    /// Operator types and node names.
    pub exclude: Vec<String>,
    /// Weights are taken from the session at the first run, and not from the model at load.
    pub has_session_weights: bool,
    pub trace: Option<PathBuf>,
    pub verbose: bool,
    pub claim_debug: bool,
}

struct Setting {
    name: &'static str,
    valid: &'static str,
    /// `None` if the text is not valid.
    apply: fn(&mut Config, &str) -> Option<()>,
}

const BYTES: &str = "a number of bytes in decimal digits, such as 33554432";

const SETTINGS: &[Setting] = &[
    Setting {
        name: "wired_limit_bytes",
        valid: BYTES,
        apply: |config, text| config.budget(Limit::Wired, text),
    },
    Setting {
        name: "cache_limit_bytes",
        valid: BYTES,
        apply: |config, text| config.budget(Limit::Cache, text),
    },
    Setting {
        name: "memory_limit_bytes",
        valid: BYTES,
        apply: |config, text| config.budget(Limit::Memory, text),
    },
    Setting {
        name: "device",
        valid: "auto, gpu, cpu or cpu_as_gpu",
        apply: |config, text| {
            config.device = match text {
                "auto" => None,
                "gpu" => Some(Device::Gpu),
                "cpu" => Some(Device::Cpu),
                "cpu_as_gpu" => Some(Device::CpuAs(Backend::Metal)),
                _ => return None,
            };
            Some(())
        },
    },
    Setting {
        name: "compile",
        valid: "auto, on or off",
        apply: |config, text| {
            config.never_compiles = match text {
                "auto" | "on" => false,
                "off" => true,
                _ => return None,
            };
            Some(())
        },
    },
    Setting {
        name: "claim",
        valid: "all or worthwhile",
        apply: |config, text| {
            config.only_worthwhile = match text {
                "all" => false,
                "worthwhile" => true,
                _ => return None,
            };
            Some(())
        },
    },
    Setting {
        name: "precision",
        valid: "model, float32 or float16",
        apply: |config, text| {
            config.precision = match text {
                "model" => Precision::Model,
                "float32" => Precision::Float32,
                "float16" => Precision::Float16,
                _ => return None,
            };
            Some(())
        },
    },
    Setting {
        name: "exclude",
        valid: "operator types or node names, separated by commas",
        apply: |config, text| {
            config.exclude =
                text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect();
            Some(())
        },
    },
    Setting {
        name: "weights",
        valid: "model or session",
        apply: |config, text| {
            config.has_session_weights = match text {
                "model" => false,
                "session" => true,
                _ => return None,
            };
            Some(())
        },
    },
    Setting {
        name: "trace",
        valid: "a file's path, in UTF-8",
        apply: |config, text| {
            config.trace = (!text.is_empty()).then(|| text.into());
            Some(())
        },
    },
    Setting {
        name: "verbose",
        valid: "0 or 1",
        apply: |config, text| flag(text).map(|on| config.verbose = on),
    },
    Setting {
        name: "claim_debug",
        valid: "0 or 1",
        apply: |config, text| flag(text).map(|on| config.claim_debug = on),
    },
];

fn flag(text: &str) -> Option<bool> {
    match text {
        "0" => Some(false),
        "1" => Some(true),
        _ => None,
    }
}

impl Config {
    fn budget(&mut self, limit: Limit, text: &str) -> Option<()> {
        // Rust's own parser would take a leading plus.
        if !text.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        self.budgets.push((limit, text.parse().ok()?));
        Some(())
    }

    /// Fails as a session with this provider option would.
    pub fn check(name: &str, value: &str) -> Result<()> {
        Self::new(&[(format!("{PROVIDER_PREFIX}{name}"), value.into())], |_| None).map(drop)
    }

    /// For each option the first source with a value wins, and later ones are not parsed.
    pub fn new(session: &[(String, String)], environment: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        for (key, _) in session {
            let name = key.strip_prefix(PROVIDER_PREFIX).or(key.strip_prefix(SESSION_PREFIX));
            if let Some(name) = name.filter(|&name| SETTINGS.iter().all(|setting| setting.name != name)) {
                let known = SETTINGS.iter().map(|setting| setting.name).join(", ");
                bail!("unknown option {name:?} (as {key:?}); the options are {known}");
            }
        }
        let mut config = Self::default();
        for Setting { name, valid, apply } in SETTINGS {
            let variable = format!("{ENVIRONMENT_PREFIX}{}", name.to_uppercase());
            let entry = |prefix| {
                session
                    .iter()
                    .find(|(key, _)| key.strip_prefix(prefix) == Some(*name))
                    .map(|(_, value)| value.into())
            };
            let found = (entry(PROVIDER_PREFIX).map(|value| (value, "the provider options")))
                .or_else(|| entry(SESSION_PREFIX).map(|value| (value, "the session config")))
                .or_else(|| environment(&variable).map(|value| (value, "the environment")));
            if let Some((value, source)) = found {
                value.to_str().and_then(|text| apply(&mut config, text)).with_context(|| {
                    format!("{name} ({SESSION_PREFIX}{name}, {variable}) is {value:?} in {source}, but must be {valid}")
                })?;
            }
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    fn config(session: &[(&str, &str)], environment: &[(&str, &[u8])]) -> Result<Config> {
        let session: Vec<_> = session.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        Config::new(&session, |name| {
            environment
                .iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| OsString::from_vec(value.to_vec()))
        })
    }

    #[test]
    fn the_first_source_wins_and_later_ones_are_not_parsed() {
        let session = [
            ("ep.mlxexecutionprovider.cache_limit_bytes", "0"),
            ("ep.mlx.cache_limit_bytes", "junk"),
            ("ep.mlx.memory_limit_bytes", "18446744073709551615"),
            ("ep.other.thing", "1"),
        ];
        let environment: [(_, &[u8]); 2] = [
            ("ONNXRUNTIME_EP_MLX_MEMORY_LIMIT_BYTES", b"junk"),
            ("ONNXRUNTIME_EP_MLX_WIRED_LIMIT_BYTES", b"007"),
        ];
        let budgets = config(&session, &environment).unwrap().budgets;
        assert_eq!(budgets, [(Limit::Wired, 7), (Limit::Cache, 0), (Limit::Memory, usize::MAX)]);
        assert_eq!(config(&[], &[]).unwrap(), Config::default());
    }

    #[test]
    fn a_bad_budget_names_the_key_the_variable_and_a_valid_spelling() {
        let variable = "ONNXRUNTIME_EP_MLX_WIRED_LIMIT_BYTES";
        let bad: [&[u8]; 9] =
            [b"", b"-1", b"+1", b"1.5", b" 32", b"32MiB", b"18446744073709551616", b"3\xff", "٣".as_bytes()];
        for value in bad {
            let message = config(&[], &[(variable, value)]).unwrap_err().to_string();
            assert!(
                ["ep.mlx.wired_limit_bytes", variable, "33554432"].iter().all(|part| message.contains(part)),
                "{message}"
            );
        }
    }

    #[test]
    fn the_c_header_names_every_option() {
        let header = include_str!("../include/onnxruntime/mlx_provider.h");
        for Setting { name, .. } in SETTINGS {
            assert!(
                header.contains(&format!("#define ORT_MLX_OPTION_{} \"{name}\"", name.to_uppercase())),
                "{name}"
            );
        }
    }
}
