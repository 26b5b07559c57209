//! The Ansible example, run by the real `ansible-playbook`.

use std::env;

use cutover_test_support::*;

#[test]
fn the_playbook_releases_is_idempotent_and_keeps_a_bad_manifest_off_the_host() {
    let (mut host, root) = (Host::new(), tool("ansible"));
    host.source = "manifests";
    host.shell("mkdir manifests").exits(0);
    host.start("");
    let play = |version: &str, image: &str| {
        let variables = host.expand(format!(
            r#"{{"ansible_become": false, "ansible_python_interpreter": "{}/usr/bin/python3",
                "cutover_dir": "$DIR/manifests", "web_listen": "127.0.0.1:$PORT", "web_image": "{image}",
                "web_env": {{"APP_LISTEN": 3000, "APP_VERSION": "{version}"}}}}"#,
            root.display()
        ));
        unpacked("ansible", "usr/bin/python3")
            .arg(root.join("usr/bin/ansible-playbook"))
            .args(["-i", "localhost,", "-c", "local", "-e", &variables])
            .arg(format!("{ROOT}/examples/ansible/deploy.yml"))
            .env(
                "PATH",
                format!("{}:{}", built("").display(), env::var("PATH").unwrap()),
            )
            .envs([
                ("CUTOVER_STATE_DIR", host.path("state")),
                ("ANSIBLE_REMOTE_TMP", host.path("ansible")),
            ])
            .envs([("HOME", host.path("")), ("LC_ALL", "C.UTF-8".into())])
            .run()
    };

    play("one", "$IMAGE").exits(0).says("changed=1");
    host.assert_serves("one");
    play("one", "$IMAGE").exits(0).says("changed=0");
    play("two", "$IMAGE").exits(0).says("changed=1");
    host.assert_serves("two");

    let good = host.read_file("manifests/web.yaml");
    play("three", "Not An Image")
        .exits(2)
        .says("failed to validate")
        .says("image reference");
    assert_eq!(host.read_file("manifests/web.yaml"), good);
    host.assert_serves("two");
}
