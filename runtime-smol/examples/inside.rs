//! A broker inside a program, which also publishes and subscribes.

use hikyaku::{Listener, QoS, Server, Session, Settings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut settings = Settings { listeners: vec![Listener::local(0)], ..Settings::default() };
    settings.persistence.enabled = false;
    let server = Server::start(settings)?;
    let broker = server.handle();
    let serving = smol::spawn(server.run());
    println!("listening on {}", broker.addresses()[0]);

    smol::block_on(async {
        let mut client = broker.connect("thermostat", Session::Clean).await?;
        client.subscribe("rooms/+/temperature", QoS::AtLeastOnce).await?;
        client.publish("rooms/hall/temperature", b"21.5", QoS::AtLeastOnce).await?;
        let message = client.receive().await?;
        println!("{}: {}", message.topic, String::from_utf8_lossy(&message.payload));

        broker.stop();
        Ok(serving.await?)
    })
}
