//! What only network plugins have: their versions, how they are found, and the ways back from one that fails.

use std::os::unix::fs::symlink;
use std::process::Command;

use crate::hosts::{Network, on_hosts};
use crate::job::{Job, after};
use crate::support::strict_plugin::{self, VERSIONS};
use crate::support::tools;

const PLUGIN: Network = Network::Plugin("");

#[test]
fn every_call_is_right_on_every_version_and_connections_close_gently() {
    let plugins: Vec<_> = VERSIONS.filter_map(strict_plugin::build).collect();
    on_hosts(2, PLUGIN, &[], |hosts| {
        for plugin in &plugins {
            let job = Job::start_with(hosts, "1g 2", "everything-and-close", |rank, command| {
                command.env("NCCL_NET_PLUGIN", plugin).env("STRICT_PLUGIN", ["gpu", ""][rank]);
            });
            for output in job.success() {
                PLUGIN.assert_used(&output);
                assert!(!output.contains("the strict plugin is closed"), "{}: {output}", plugin.display());
            }
        }
    });
}

#[test]
fn an_old_plugin_is_started_once_even_across_a_shutdown() {
    let Some(plugin) = strict_plugin::build(8) else { return };
    on_hosts(2, PLUGIN, &[], |hosts| {
        Job::start_with(hosts, "1 2", "sum-after-shutdown", |_, command| {
            _ = command.env("NCCL_NET_PLUGIN", &plugin)
        })
        .success();
    });
}

#[test]
fn a_plugin_is_found_as_nccl_and_rccl_find_it() {
    let Some(plugin) = strict_plugin::build(*VERSIONS.end()) else { return };
    on_hosts(2, PLUGIN, &[], |hosts| {
        // The file that is there, the variables, and whether it is used.
        let cases: [(_, &[_], _); 9] = [
            ("libnccl-net.so", &[], true),
            ("librccl-net.so", &[], true),
            ("libnccl-net-x.so", &[("NCCL_NET_PLUGIN", "other, x")], true),
            ("libx.so", &[("NCCL_NET_PLUGIN", "libx.so"), ("NCCL_NET", "STRICT")], true),
            ("libnccl-net-x.so", &[], false),
            ("libnccl-net.so", &[("NCCL_NET_PLUGIN", "None")], false),
            ("libnccl-net.so", &[("NCCL_NET", "Socket")], false),
            ("libnccl-net.so", &[("NCCL_IB_DISABLE", "1")], false),
            ("libnccl-net.so", &[("STRICT_PLUGIN", "absent")], false),
        ];
        for (file, variables, is_used) in cases {
            let folder = tempfile::tempdir().unwrap();
            symlink(&plugin, folder.path().join(file)).unwrap();
            let [(search_path, stand_in), _] = tools::stand_in_env().unwrap();
            let job = Job::start_with(hosts, "1g 2", "sum 8", |_, rank| {
                rank.env(search_path, format!("{}:{stand_in}", folder.path().display()));
                rank.env("NCCL_NET_PLUGIN", "").envs(variables.iter().copied());
            });
            for output in job.success() {
                if is_used { PLUGIN } else { Network::Tcp }.assert_used(&output);
                assert!(!output.contains("WARN"), "{output}");
            }
        }
    });
}

#[test]
fn a_plugin_that_is_wanted_and_fails_gets_one_warning_with_the_cause() {
    on_hosts(2, PLUGIN, &[], |hosts| {
        let cases = [
            ("NCCL_NET_PLUGIN", "lost", Network::Tcp, "there is no lost or librccl-net-lost.so"),
            ("NCCL_NET", "Other", Network::Tcp, r#"NCCL_NET is "Other", and the plugin is "Strict""#),
            ("STRICT_PLUGIN", "absent", Network::Tcp, "cannot find its hardware"),
            ("STRICT_PLUGIN", "refuses", Network::Tcp, "cannot connect (13)"),
            ("STRICT_PLUGIN", "blind", PLUGIN, "GPU memory failed its test"),
        ];
        for (name, value, network, cause) in cases {
            let prepare = |rank, command: &mut Command| {
                command
                    .env("CONVOKE_TIMEOUT", "10")
                    .envs((rank == 1 || value == "refuses").then_some((name, value)));
            };
            let outputs = Job::start_with(hosts, "1g 2g", "sum 5000", prepare).success();
            outputs.iter().for_each(|output| network.assert_used(output));
            let all = outputs.concat();
            assert!(all.matches("WARN").count() == 1 && all.contains(cause), "{all}");
        }
    });
}

#[test]
fn a_request_that_fails_fails_every_rank() {
    on_hosts(3, PLUGIN, &[], |hosts| {
        let job = Job::start_with(hosts, "1 2 3", "sum-for-ever 40000", |rank, command| {
            command.envs((rank == 1).then_some(("STRICT_PLUGIN", "fails")));
        });
        for rank in job.wait() {
            PLUGIN.assert_used(&rank.output);
            assert!(after("error: ", &rank.output).contains("cannot move data (5)"), "{rank}");
        }
    });
}
