// Does the jobs of the group "g" in the log "t", and prints the payload of each before it answers.
const { writeSync } = require("node:fs");
const { setTimeout } = require("node:timers/promises");
const { connect } = require("nats");

(async () => {
  const nc = await connect({ servers: process.env.NATS_URL });
  const consumer = await nc.jetstream().consumers.get("t", "g");
  for await (const job of await consumer.consume({ max_messages: 20 })) {
    await setTimeout(1);
    writeSync(1, `${job.string()}\n`);
    job.ack();
  }
})();
