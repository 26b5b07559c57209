//! The backend API's four routes: list the backends, add one, make one the default, and remove one.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use axum::{
    Form, Router,
    body::to_bytes,
    extract::{Request, State},
    http::StatusCode,
    middleware::{self, Next},
    response::Response,
    routing::{get, post},
};
use cutover_core::{
    base::{Address, VersionName},
    manifest::{Endpoint, Health, Protocol, Service, as_in_manifest},
    state::stored::{Backend, BackendEdit, Backends, EditError},
};
use tokio::time::timeout;

use super::{Api, Refusal, auth, closing, socket};
use crate::{
    adapters::probe,
    controller::{AcceptedEdit, BackendRequest},
};

const MAX_BODY_BYTES: usize = 64 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(5);
/// How much longer an edit may take than the service's start timeout, warm-up and drain timeout
/// together.
const EDIT_TIMEOUT_MARGIN: Duration = Duration::from_secs(5);

type Fields = HashMap<String, String>;
type EditResponse = Result<&'static str, Refusal>;

pub fn router(api: Api) -> Router {
    Router::new()
        .route("/backend", get(list))
        .route("/backend/add", post(add))
        .route("/backend/update-latest", post(update_latest))
        .route("/backend/remove", post(remove))
        .fallback(async || unknown_route(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(async || unknown_route(StatusCode::METHOD_NOT_ALLOWED))
        .layer(middleware::from_fn_with_state(api.clone(), guard))
        .with_state(api)
}

fn unknown_route(status: StatusCode) -> Refusal {
    let known = "GET /backend, and POST /backend/add, /backend/update-latest and /backend/remove";
    Refusal(
        status,
        format!("there is no such request; there are {known}"),
    )
}

/// Runs before every handler: authorizes the request, and reads its body within limits.
async fn guard(State(api): State<Api>, request: Request, next: Next) -> Result<Response, Refusal> {
    auth::authorize(request.headers(), &api.definition()?.1)?;
    // A client that stalls must not occupy a connection forever.
    let (head, body) = request.into_parts();
    let body = match timeout(BODY_TIMEOUT, to_bytes(body, MAX_BODY_BYTES)).await {
        Ok(Ok(body)) => body,
        Ok(Err(_)) => {
            let why = format!("the body is cut short, or is over {MAX_BODY_BYTES} bytes");
            return Err(Refusal(StatusCode::PAYLOAD_TOO_LARGE, why));
        }
        Err(_) => {
            return Err(Refusal(
                StatusCode::REQUEST_TIMEOUT,
                "the body did not arrive in time".to_owned(),
            ));
        }
    };
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

async fn list(State(api): State<Api>) -> Result<String, Refusal> {
    let backends = api.backends().await?;
    let line = |(version, backend): (&VersionName, &Backend)| {
        let mark = if backends.is_default(version) {
            "\t*"
        } else {
            ""
        };
        format!("{version}\t{}{mark}\n", backend.named.display())
    };
    Ok(backends.iter().map(line).collect())
}

async fn add(State(api): State<Api>, Form(fields): Form<Fields>) -> EditResponse {
    let (service, _) = api.definition()?;
    let version = required(&fields, "version", as_in_manifest::version_name)?;
    let named = required(&fields, "sock", |text| {
        match as_in_manifest::endpoint(&format!(
            "unix:{}",
            text.strip_prefix("unix:").unwrap_or(text)
        )) {
            Ok(Endpoint::Unix(path)) => Ok(path),
            _ => Err("give the absolute path of a Unix socket, of at most 107 bytes".to_owned()),
        }
    })?;
    let health_path = optional(&fields, "hc", |text| match service.protocol {
        Protocol::Grpc => {
            Err("a gRPC service is checked by its health service, not by a path".to_owned())
        }
        _ => as_in_manifest::request_path(text),
    })?;
    let as_default = optional(&fields, "latest", |text| match text {
        "0" | "1" => Ok(text == "1"),
        _ => Err("write 1 or 0".to_owned()),
    })?;
    let backend = Backend {
        socket: api.validate_socket(&named)?,
        named,
        health_path,
    };
    check_health(&service, &version, &backend).await?;
    api.edit(
        version,
        BackendEdit::Add {
            backend,
            as_default: as_default.unwrap_or(false),
        },
    )
    .await
}

async fn update_latest(State(api): State<Api>, Form(fields): Form<Fields>) -> EditResponse {
    let version = required(&fields, "version", as_in_manifest::version_name)?;
    if let Some(backend) = api.backends().await?.get(&version) {
        api.validate_socket(&backend.socket)?;
        check_health(&api.definition()?.0, &version, backend).await?;
    }
    api.edit(version, BackendEdit::MakeDefault).await
}

async fn remove(State(api): State<Api>, Form(fields): Form<Fields>) -> EditResponse {
    api.edit(
        required(&fields, "version", as_in_manifest::version_name)?,
        BackendEdit::Remove,
    )
    .await
}

/// An empty field counts as missing, because that is what a script sends for a variable that is not
/// set.
fn optional<T>(
    fields: &Fields,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, Refusal> {
    let parsed = fields
        .get(name)
        .filter(|text| !text.is_empty())
        .map(|text| parse(text));
    parsed
        .transpose()
        .map_err(|why| Refusal(StatusCode::BAD_REQUEST, format!("{name}: {why}")))
}

fn required<T>(
    fields: &Fields,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T, Refusal> {
    optional(fields, name, parse)?
        .ok_or_else(|| Refusal(StatusCode::BAD_REQUEST, format!("{name} is missing")))
}

async fn check_health(
    service: &Service,
    version: &VersionName,
    backend: &Backend,
) -> Result<(), Refusal> {
    let path = backend
        .health_path
        .clone()
        .or_else(|| service.health.path.clone());
    let health = Health {
        path,
        ..service.health_of(version)
    };
    probe::once(
        &Address::Unix(backend.socket.clone()),
        service.protocol,
        &health,
    )
    .await
    .map_err(|finding| {
        Refusal(
            StatusCode::BAD_REQUEST,
            format!("{} is not healthy: {finding}", backend.named.display()),
        )
    })
}

impl Api {
    fn validate_socket(&self, socket: &Path) -> Result<PathBuf, Refusal> {
        socket::validate(socket, &self.definition()?.1, &self.layout)
    }

    async fn backends(&self) -> Result<Backends, Refusal> {
        let service = self.definition()?.0.name.clone();
        self.send(|reply| BackendRequest::Read { service, reply })
            .await
    }

    /// Sends the edit to the controller, and waits until it has taken effect. It waits even if the
    /// edit changes nothing, so that a script can repeat a request that has timed out.
    async fn edit(&self, version: VersionName, edit: BackendEdit) -> EditResponse {
        let (service, _) = self.definition()?;
        let request = |reply| BackendRequest::Edit {
            service: service.name.clone(),
            version,
            edit,
            reply,
        };
        let AcceptedEdit {
            is_change,
            saved,
            mut waiting_for,
        } = self.send(request).await?.map_err(|error| {
            let status = match error {
                EditError::Unknown(_) => StatusCode::NOT_FOUND,
                EditError::IsDefault(_) | EditError::Full => StatusCode::CONFLICT,
            };
            Refusal(status, error.to_string())
        })?;
        saved.await.map_err(|error| {
            Refusal(
                StatusCode::INTERNAL_SERVER_ERROR,
                format!("accepted, but a restart would undo it: {error}"),
            )
        })?;
        let limit = service.health.start_timeout
            + service.warmup.unwrap_or_default()
            + service.drain_timeout
            + EDIT_TIMEOUT_MARGIN;
        let confirmed = timeout(limit, async {
            waiting_for.wait_for(Option::is_none).await.is_ok()
        })
        .await;
        match confirmed {
            Ok(true) => Ok(if is_change { "ok" } else { "no updates" }),
            Ok(false) => Err(closing()),
            Err(_) => {
                let reason = waiting_for.borrow().clone().unwrap_or_default();
                Err(Refusal(
                    StatusCode::GATEWAY_TIMEOUT,
                    format!("stored, but not yet in effect: {reason}"),
                ))
            }
        }
    }
}
