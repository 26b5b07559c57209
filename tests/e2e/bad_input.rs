//! A manifest that is wrong, missing or half written removes nothing from the host.

use std::fs::{self, File};
use std::io::Write;

use cutover_test_support::*;

fn on_directory(remove_after: &str) -> Host {
    let mut host = Host::new();
    host.source = "etc";
    host.write_file("etc/web.yaml", web("v1"));
    host.write_file("etc/api.yaml", service("api", "v1"));
    host.start(&format!("--remove-after {remove_after}"));
    host.wait().exits(0);
    host
}

#[test]
fn a_rejected_file_keeps_its_last_good_content_while_the_others_apply() {
    let host = on_directory("3s");
    let load = host.load();
    host.write_file("etc/web.yaml", web("v2").with("canery: {}"));
    host.wait().exits(2).says("canery");
    host.restart();
    assert!(host.await_error("web.yaml").contains("canery"));
    host.write_file("etc/api.yaml", service("api", "v2"));
    until("the other file applies", || {
        host.service("api")["traffic"]["v2"] == 100
    });
    load.assert_flawless();

    let removed = host.docker_on_instance("rm -f", "v1");
    until("the last good content is repaired", || {
        host.serves("v1") && host.instance("v1") != removed
    });
    host.write_file("etc/web.yaml", web("v2"));
    host.wait().exits(0);
}

#[test]
fn a_missing_or_empty_source_never_means_remove_everything() {
    let host = on_directory("1s");
    let (load, containers) = (host.load(), host.containers());
    for script in ["truncate -s 0 etc/*", "rm etc/*", "rmdir etc"] {
        host.shell(script).exits(0);
        host.wait().exits(2);
        throughout(2, &format!("`{script}` removes nothing"), || {
            host.containers() == containers
        });
    }
    load.assert_flawless();
}

#[test]
fn a_service_that_disappears_is_removed_late_and_never_while_a_file_is_rejected() {
    let host = on_directory("3s");
    let containers = host.containers();
    fs::remove_file(host.path("etc/api.yaml")).unwrap();
    host.await_phase("api", "waiting");
    host.write_file("etc/broken.yaml", "kind: [");
    throughout(5, "api is kept", || host.containers() == containers);

    fs::remove_file(host.path("etc/broken.yaml")).unwrap();
    host.wait().exits(0);
    assert_eq!(host.containers(), [host.instance("v1")]);
    assert!(host.service("api").is_null());
}

#[test]
fn a_file_is_not_read_while_its_writer_is_part_way_through() {
    let host = Host::new();
    host.deploy(web("v1 v2"));
    let containers = host.containers();
    let whole = host.expand(web("v1 v2 v3"));
    // The text before `v2` is a valid manifest by itself, and applying it would remove `v2`.
    let (first, rest) = whole.split_at(whole.find("  v2:").unwrap());
    let mut file = File::create(host.path(host.source)).unwrap();
    file.write_all(first.as_bytes()).unwrap();
    throughout(6, "nothing is removed", || host.containers() == containers);
    file.write_all(rest.as_bytes()).unwrap();
    drop(file);
    until("v3 starts", || host.instances("web", "v3").len() == 1);
    assert!(containers.iter().all(|id| is_running(id)));
}

#[test]
fn a_byte_order_mark_crlf_empty_documents_and_anchors_make_no_difference() {
    let host = Host::bare();
    let render = |text: &str| {
        host.write(text);
        host.cutover("render").exits(0).stdout
    };
    let clean = web("v1 v2").with("canary: {v2: 5}").to_string();
    let expected = render(&clean);
    for saved in [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        format!("---\n---\n{clean}---\n# nothing\n"),
        clean.replace("v2: 5", "v2: '5'"),
        format!(
            "x-base: &base {{image: '$IMAGE'}}\n{}",
            clean.replace("  image: '$IMAGE'", "  <<: *base")
        ),
    ] {
        assert_eq!(render(&saved), expected, "for {saved:?}");
    }
}

#[test]
fn common_mistakes_get_a_message_that_names_the_cause() {
    let host = Host::bare();
    let clean = web("v1").to_string();
    for (text, cause) in [
        (clean.replace("  v1", "\tv1"), "tab"),
        (clean.replace("  v1", "\u{a0}\u{a0}v1"), "no-break space"),
        (format!("{clean}listen: 1\n"), "listen"),
        (format!("```yaml\n{clean}```\n"), "fence"),
        (String::new(), "empty"),
    ] {
        host.write(text);
        host.cutover("validate")
            .exits(2)
            .says("desired.yaml")
            .says(cause);
    }
}

#[test]
fn a_thousand_services_load_and_input_over_the_limits_is_refused() {
    let host = Host::bare();
    let services: Vec<_> = (0..1000)
        .map(|number| service(&format!("s{number}"), "v1").to_string())
        .collect();
    host.write(services.join("---\n"));
    host.cutover("validate").exits(0);

    let level = |n: usize| format!("x-{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9));
    let aliases = format!("x-0: &a0 [x]\n{}", (1..12).map(level).collect::<String>());
    let depth = format!("x-deep: {}{}\n", "[".repeat(40_000), "]".repeat(40_000));
    for excess in [aliases, depth] {
        host.write(format!("{}{excess}", web("v1")));
        host.cutover("validate").exits(2).says("desired.yaml");
    }
    File::create(host.path(host.source))
        .unwrap()
        .set_len(1 << 32)
        .unwrap();
    host.cutover("validate").exits(2).says("MiB");
}

#[test]
fn waiting_for_a_service_that_a_rejected_file_also_defines_exits_2() {
    let mut host = Host::new();
    host.source = "manifests";
    host.write_file("manifests/web.yaml", web("v1"));
    host.write_file("manifests/old.yaml/ignored", "");
    host.start("");
    host.cutover("wait web").exits(0);
    host.write_file("manifests/copy.yaml", web("v2"));
    host.cutover("wait web").exits(2).says("copy.yaml");
}
