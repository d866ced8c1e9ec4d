//! `/health` under a model that is not a language model.

use quantmill_engine::Precision;
use quantmill_engine::encoder::EncoderBuilder;
use quantmill_files::ModelFiles;
use quantmill_graph::Error;
use quantmill_server::{Kind, Loaded, Offer, Resident};
use serde_json::json;

use crate::harness::{TestServer, fixture};

#[test]
fn a_device_that_is_lost_under_an_embedder_fails_the_health_check() {
    let server = TestServer::with(|setup| {
        setup.other = Some(|device| {
            let files = ModelFiles::open(&fixture().with_file_name("encoders/bert")).unwrap();
            let builder = EncoderBuilder::new(&files, None, Precision::Exact, None).unwrap();
            let model = Loaded::Encoder(builder.build(&device).unwrap());
            Offer {
                names: vec!["bert".into()],
                kind: Kind::Embedder,
                context: builder.spec.context,
                resident: Some(Resident { model, bytes: 0 }),
                loader: Box::new(|_| Err("it can be loaded only once".into())),
            }
        });
    });
    let embed = || server.post("/v1/embeddings", &json!({ "input": "a" }));
    let passing = Error::Device { device: "mock".into(), reason: "a kernel".into() };
    server.control.with_state(|it| it.errors = [passing].into());
    embed().assert_error(500, "a kernel");
    server.get("/health").json(200);
    embed().json(200);

    server.control.with_state(|it| it.lost = true);
    embed().assert_error(503, "it fell off");
    server.get("/health").assert_error(503, "it fell off");
}
