//! A broker inside a program, which also publishes and subscribes.

use hikyaku_std::{Listener, QoS, Server, Session, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut settings = Settings { listeners: vec![Listener::local(0)], ..Settings::default() };
    settings.persistence.enabled = false;
    let server = Server::start(settings)?;
    println!("listening on {}", server.handle().addresses()[0]);

    let mut client = server.connect("thermostat", Session::Clean)?;
    client.subscribe("rooms/+/temperature", QoS::AtLeastOnce)?;
    client.publish("rooms/hall/temperature", b"21.5", QoS::AtLeastOnce)?;
    let message = client.receive()?;
    println!("{}: {}", message.topic, String::from_utf8_lossy(&message.payload));

    Ok(server.stop()?)
}
