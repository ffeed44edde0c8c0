//! An HTTP server on a thread of its own, for mocks.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls_pki_types::PrivateKeyDer;
use tokio::sync::oneshot;
use tokio_rustls::TlsAcceptor;

pub struct Server {
    pub address: SocketAddr,
    _stop: oneshot::Sender<()>,
}

impl Server {
    /// Speaks HTTPS if it is given an authority to get a certificate from.
    pub fn start<F>(
        authority: Option<&Authority>,
        answer: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response<s3s::Body>> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        let (tls, answer) = (authority.map(Authority::acceptor), Arc::new(answer));
        let service = service_fn(move |request: Request<Incoming>| {
            let answer = answer.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect().await?.to_bytes();
                Ok::<_, hyper::Error>(answer(Request::from_parts(head, body)).await)
            }
        });
        let accept = async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                let (tls, service) = (tls.clone(), service.clone());
                tokio::spawn(async move {
                    socket.set_nodelay(true).ok()?;
                    let http = http1::Builder::new();
                    match tls {
                        Some(tls) => {
                            let socket = tls.accept(socket).await.ok()?;
                            http.serve_connection(TokioIo::new(socket), service).await.ok()
                        }
                        None => http.serve_connection(TokioIo::new(socket), service).await.ok(),
                    }
                });
            }
        };
        let (_stop, stopped) = oneshot::channel();
        std::thread::spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.unwrap();
            runtime.spawn(accept);
            runtime.block_on(stopped)
        });
        Self { address, _stop }
    }
}

/// A private certificate authority.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// Whether servers present the authority's own certificate, as `openssl req -x509` makes them.
    serves_its_own: bool,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        Self { serves_its_own: false, ..Self::serving_its_own(params) }
    }

    pub fn serving_its_own(mut params: CertificateParams) -> Self {
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { issuer, serves_its_own: true }
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    fn acceptor(&self) -> TlsAcceptor {
        let new_key = KeyPair::generate().unwrap();
        let (chain, key) = if self.serves_its_own {
            (vec![self.issuer.der().clone()], self.issuer.key())
        } else {
            let params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
            (vec![params.signed_by(&new_key, &self.issuer).unwrap().der().clone()], &new_key)
        };
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap();
        let config = config.with_no_client_auth().with_single_cert(chain, key);
        Arc::new(config.unwrap()).into()
    }
}
