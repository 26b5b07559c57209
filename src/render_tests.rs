//! Golden files, and a real Envoy's word on them and on whatever else the reader accepts.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use cutover_core::{
    dry_run::from_nothing,
    manifest::arbitrary,
    render::*,
    state::layout::Layout,
    xds::{File, FileId, Listener, Published, egress_key},
};
use proptest::{
    strategy::{Strategy, ValueTree},
    test_runner::TestRunner,
};
use serde_json::Value;

use crate::{
    adapters::envoy::Admin,
    controller::{Manifests, Source},
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// `None` if the reader rejects it.
fn published(manifest: &Path, layout: &Layout) -> Option<Published> {
    let mut manifests = Manifests::new(Source::parse(manifest), None, Duration::ZERO);
    manifests.read(&[]);
    let preview = manifests
        .problems()
        .is_empty()
        .then(|| from_nothing(manifests.desired(), &layout.links()))?;
    assert!(preview.is_converged, "{:#?}", preview.services);
    Some(preview.published)
}

fn files(published: &Published, layout: &Layout) -> Vec<(String, String)> {
    Renderer::new(layout.clone(), Overrides::new())
        .unwrap()
        .all(published)
        .unwrap()
}

fn golden_manifests() -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(ROOT).join("tests/golden"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let manifests: Vec<_> = entries
        .filter(|path| path.extension() == Some("yaml".as_ref()))
        .collect();
    assert!(!manifests.is_empty());
    manifests
}

fn real_envoy() -> Option<PathBuf> {
    let envoy = env::var_os("CUTOVER_TEST_ENVOY").map_or(
        Path::new(ROOT).join("target/tools/envoy/envoy"),
        PathBuf::from,
    );
    if !envoy.exists() {
        assert!(
            !env::var("CI").is_ok_and(|ci| ci == "true"),
            "this test needs Envoy"
        );
        let _ = writeln!(
            io::stderr(),
            "\nSKIPPED a rendering test: it needs Envoy, which `make test` fetches"
        );
    }
    envoy.exists().then_some(envoy)
}

/// Says whether the reader accepted the manifest.
async fn envoy_loads_without_a_warning(envoy: &Path, manifest: &Path) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let layout = Layout::new(folder.path().to_owned());
    let Some(published) = published(manifest, &layout) else {
        return false;
    };
    let egress = published
        .all_listeners()
        .filter_map(|listener| match listener {
            Listener::Egress { service, version } => {
                Some(layout.egress_dir(&egress_key(service, version)))
            }
            _ => None,
        });
    egress
        .chain([layout.envoy_dir(), layout.logs()])
        .for_each(|folder| fs::create_dir_all(folder).unwrap());
    let renderer = Renderer::new(layout.clone(), Overrides::new()).unwrap();
    fs::write(layout.bootstrap(), renderer.bootstrap().unwrap()).unwrap();
    for file in published.files() {
        let text = renderer.file(&file).unwrap();
        let text = if file.id() == FileId::Listeners {
            on_any_free_port(&text)
        } else {
            text
        };
        fs::write(layout.envoy_file(file.id()), text).unwrap();
    }

    let log = layout.logs().join("envoy.log");
    let mut process = tokio::process::Command::new(envoy);
    process
        .args([
            "--disable-hot-restart",
            "--concurrency",
            "1",
            "--log-level",
            "warn",
            "-c",
        ])
        .arg(layout.bootstrap());
    let _process = process
        .stdout(Stdio::null())
        .stderr(fs::File::create(&log).unwrap())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let (admin, start) = (Admin::new(layout.admin_socket()), Instant::now());
    loop {
        let is_loaded = admin.loaded(None).await.is_ok_and(|loaded| {
            let is_held = |file: File| {
                loaded
                    .files
                    .get(&file.id())
                    .is_none_or(|serial| *serial == file.config_version())
            };
            published.files().all(is_held)
                && published
                    .all_listeners()
                    .all(|listener| loaded.listening.contains(&listener.name()))
        });
        let (warnings, manifest) = (
            fs::read_to_string(&log).unwrap(),
            fs::read_to_string(manifest).unwrap(),
        );
        // Envoy has no other way for a route to match a range of addresses, or to replace an answer.
        let is_expected = |line: &str| {
            line.contains("marked as work-in-progress")
                && (line.contains("'xds.core.v3.CidrRange'") || line.contains(".custom_response."))
        };
        assert!(
            warnings
                .split_inclusive('\n')
                .all(|line| is_expected(line) || !line.ends_with('\n'))
                && start.elapsed() < Duration::from_secs(60),
            "{warnings}\nfor\n{manifest:.4000}"
        );
        if is_loaded {
            return true;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

fn on_any_free_port(listeners: &str) -> String {
    let mut file: Value = serde_json::from_str(listeners).unwrap();
    for listener in file["resources"].as_array_mut().unwrap() {
        if let Some(address) = listener.pointer_mut("/address/socket_address") {
            *address = serde_json::json!({"address": "127.0.0.1", "port_value": 0});
        }
    }
    file.to_string()
}

/// `INSTA_UPDATE=always cargo test --lib golden` writes them anew.
#[test]
fn the_golden_files_are_what_the_templates_give() {
    let layout = Layout::new("/var/lib/cutover".into());
    let mut settings = insta::Settings::new();
    settings.set_snapshot_path(Path::new(ROOT).join("tests/golden"));
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    let _bound = settings.bind_to_scope();
    for manifest in golden_manifests() {
        let mut files = files(&published(&manifest, &layout).unwrap(), &layout);
        insta::allow_duplicates!(insta::assert_snapshot!("bootstrap", files.remove(0).1));
        let text: String = files
            .iter()
            .map(|(name, text)| format!("# {name}\n{text}"))
            .collect();
        insta::assert_snapshot!(manifest.file_stem().unwrap().to_str(), text);
    }
}

#[tokio::test]
async fn a_real_envoy_loads_each_golden_file_with_no_warning() {
    let Some(envoy) = real_envoy() else { return };
    for manifest in golden_manifests() {
        assert!(envoy_loads_without_a_warning(&envoy, &manifest).await);
    }
}

#[tokio::test]
async fn a_real_envoy_loads_any_service_that_the_reader_accepts() {
    let Some(envoy) = real_envoy() else { return };
    let cases: usize = env::var("PROPTEST_CASES").map_or(32, |cases| cases.parse().unwrap());
    let (folder, mut runner) = (tempfile::tempdir().unwrap(), TestRunner::deterministic());
    let (manifest, mut loaded) = (folder.path().join("desired.yaml"), 0);
    for _ in 0..cases {
        fs::write(
            &manifest,
            arbitrary::manifest_text()
                .new_tree(&mut runner)
                .unwrap()
                .current(),
        )
        .unwrap();
        loaded += usize::from(envoy_loads_without_a_warning(&envoy, &manifest).await);
    }
    assert!(
        loaded > cases / 2,
        "only {loaded} of {cases} manifests were accepted"
    );
}

#[test]
fn what_was_rendered_before_leaves_no_trace() {
    let (layout, folder) = (Layout::new("/state".into()), tempfile::tempdir().unwrap());
    let (renderer, manifest) = (
        Renderer::new(layout.clone(), Overrides::new()).unwrap(),
        folder.path().join("a.yaml"),
    );
    for keys in [
        "name: web, hosts: [a.test], default: v1",
        "name: web, hosts: [a.test], default: v2",
        "name: web, hosts: [a.test, b.test], default: v2",
        "name: api, hosts: [a.test, b.test], default: v2",
        "name: api, default: v2",
        "name: api, default: v1",
    ] {
        let versions = "versions: {v1: {image: web:1}, v2: {image: web:2}}";
        fs::write(
            &manifest,
            format!("{{kind: Service, listen: 8080, {keys}, {versions}}}"),
        )
        .unwrap();
        let published = published(&manifest, &layout).unwrap();
        assert_eq!(
            renderer.all(&published).unwrap(),
            files(&published, &layout),
            "{keys}"
        );
    }
}

#[test]
fn an_override_may_use_all_of_the_template_language() {
    let overrides = Overrides::from([(BOOTSTRAP, "{% block all %}{}{% endblock %}".to_owned())]);
    assert_eq!(
        Renderer::new(Layout::new("/state".into()), overrides)
            .unwrap()
            .bootstrap()
            .unwrap(),
        "{}"
    );
}

#[test]
fn an_override_that_names_something_undefined_is_an_error() {
    let overrides = Overrides::from([(BOOTSTRAP, "{{ admin_sockt }}".to_owned())]);
    let renderer = Renderer::new(Layout::new("/state".into()), overrides).unwrap();
    assert!(matches!(
        renderer.bootstrap(),
        Err(Error::Template {
            name: BOOTSTRAP,
            ..
        })
    ));
}
