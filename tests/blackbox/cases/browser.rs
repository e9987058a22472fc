//! A headless Chromium, driven over its DevTools protocol.

use std::net::TcpStream;

use hikyaku_blackbox::{Broker, PATIENCE, Process, eventually};
use serde_json::{Value, json};
use tungstenite::WebSocket;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --user-data-dir=profile --remote-debugging-port=0";

/// One tab. The browser ends when this is dropped.
pub struct Browser {
    socket: WebSocket<TcpStream>,
    session: Option<String>,
    last_id: u64,
    process: Process,
}

impl Browser {
    /// Shows the status page on the broker's second port.
    pub fn at(broker: &Broker) -> Self {
        Self::open(broker, &format!("http://127.0.0.1:{}/", broker.ports[1]), &[])
    }

    /// Opens an address, with a profile in the broker's folder, and waits for the page's first figures.
    pub fn open(broker: &Broker, url: &str, flags: &[&str]) -> Self {
        let mut command = broker.beside("chromium");
        command
            .args(FLAGS.split(' '))
            .args(flags)
            .arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        // Chromium refuses to start as root with its sandbox on.
        let process =
            Process::spawn(command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox")));
        let address =
            || Some(process.output().split_once("listening on ws://")?.1.split_once('\n')?.0.to_owned());
        eventually("the browser to listen", || address().is_some());
        let address = address().unwrap();
        let stream = TcpStream::connect(address.split_once('/').unwrap().0).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let (socket, _) = tungstenite::client(format!("ws://{address}"), stream).unwrap();
        let mut browser = Self { socket, session: None, last_id: 0, process };
        let tab = browser.call("Target.createTarget", json!({ "url": url }));
        let attached =
            browser.call("Target.attachToTarget", json!({ "targetId": tab["targetId"], "flatten": true }));
        browser.session = attached["sessionId"].as_str().map(Into::into);
        browser.wait_for("main", "problem");
        browser
    }

    fn send(&mut self, method: &str, parameters: Value) -> tungstenite::Result<()> {
        self.last_id += 1;
        let mut request = json!({ "id": self.last_id, "method": method, "params": parameters });
        self.session.iter().for_each(|session| request["sessionId"] = json!(session));
        self.socket.send(request.to_string().into())
    }

    /// The result is null after an error, such as that of a page that has not loaded yet.
    fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.send(method, parameters).unwrap();
        loop {
            let mut answer: Value = self.socket.read().unwrap().to_text().unwrap().parse().unwrap();
            if answer["id"] == self.last_id {
                return answer["result"].take();
            }
        }
    }

    pub fn evaluate(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({ "expression": script, "returnByValue": true }))["result"]["value"].take()
    }

    /// The text of all elements that match a CSS selector, each on a line.
    pub fn text(&mut self, selector: &str) -> String {
        let script =
            format!("[...document.querySelectorAll({selector:?})].map((it) => it.textContent).join('\\n')");
        self.evaluate(&script).as_str().unwrap_or_default().into()
    }

    /// Waits until the text of the matching elements holds `text`.
    #[track_caller]
    pub fn wait_for(&mut self, selector: &str, text: &str) {
        eventually(&format!("{text:?} in {selector}"), || self.text(selector).contains(text));
    }

    /// Whether an element that matches and holds this text lies wholly within the window.
    pub fn is_in_view(&mut self, selector: &str, text: &str) -> bool {
        let script = format!(
            "[...document.querySelectorAll({selector:?})].filter((it) => it.textContent.includes({text:?}))
                .map((it) => it.getBoundingClientRect())
                .some((box) => box.height > 0 && box.top >= 0 && box.bottom <= innerHeight)"
        );
        self.evaluate(&script) == true
    }

    pub fn be_a_phone(&mut self) {
        let screen = json!({ "width": 375, "height": 667, "deviceScaleFactor": 2, "mobile": true });
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    /// Types over whatever is in the search box.
    pub fn search(&mut self, text: &str) {
        self.evaluate("document.getElementById('find').focus(); document.getElementById('find').select()");
        self.call("Input.insertText", json!({ "text": text }));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return eprintln!("--- the page:\n{:.4000}", self.text("body > p, main > *"));
        }
        // An orderly end lets go of the profile, so that its folder can be removed.
        self.session = None;
        self.send("Browser.close", json!({})).unwrap();
        self.process.wait();
    }
}
