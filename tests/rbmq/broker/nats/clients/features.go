// Uses each feature through the Go client. test_clients.py says what it is given and has to print.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"reflect"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
)

const wait = 30 * time.Second

var faults, notices, returns = make(chan error, 10), make(chan bool, 10), make(chan bool, 10)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func same(got, wanted any) {
	if !reflect.DeepEqual(got, wanted) {
		log.Panicf("got %v, not %v", got, wanted)
	}
}

func says(err error, words string) {
	if err == nil || !strings.Contains(strings.ToLower(err.Error()), words) {
		log.Panicf("got %v, not %q", err, words)
	}
}

func dial(more ...nats.Option) (*nats.Conn, error) {
	options := []nats.Option{nats.Token(os.Getenv("NATS_TOKEN")), nats.Timeout(wait)}
	if ca := os.Getenv("NATS_CA"); ca != "" {
		options = append(options, nats.RootCAs(ca))
	}
	return nats.Connect(os.Getenv("NATS_URL"), append(options, more...)...)
}

func ask(nc *nats.Conn, subject, text string) string {
	return string(must(nc.Request(subject, []byte(text), wait)).Data)
}

func next(subscription *nats.Subscription) string {
	return string(must(subscription.NextMsg(wait)).Data)
}

func headers(nc *nats.Conn) {
	subscription := must(nc.SubscribeSync("t.*"))
	sent := nats.Header{"Tag": {"a", "b"}}
	check(nc.PublishMsg(&nats.Msg{Subject: "t.x", Data: []byte("hi"), Header: sent}))
	got := must(subscription.NextMsg(wait))
	same([]any{got.Subject, string(got.Data), got.Header}, []any{"t.x", "hi", sent})
	check(subscription.Unsubscribe())
}

func groups(nc *nats.Conn) {
	got, closed := make(chan byte, 200), make(chan bool)
	members := must(dial(nats.ClosedHandler(func(*nats.Conn) { close(closed) })))
	for i := 0; i < 2; i++ {
		must(members.QueueSubscribe("t.g", "g", func(job *nats.Msg) { got <- job.Data[0] }))
	}
	check(members.Flush())
	for number := byte(0); number < 100; number++ {
		check(nc.Publish("t.g", []byte{number}))
	}
	check(nc.Flush())
	check(members.Drain())
	<-closed
	count, distinct := len(got), map[byte]bool{}
	for len(got) > 0 {
		distinct[<-got] = true
	}
	same([]int{count, len(distinct)}, []int{100, 100})
}

func requests(nc *nats.Conn) {
	must(nc.Subscribe("t.echo", func(request *nats.Msg) { check(request.Respond(request.Data)) }))
	same(ask(nc, "t.echo", "one"), "one")
	same(ask(nc, "t.python", "two"), "TWO")
	old := must(dial(nats.UseOldRequestStyle()))
	same(ask(old, "t.python", "three"), "THREE")
	old.Close()
	_, err := nc.Request("t.nobody", nil, wait)
	same(err, nats.ErrNoResponders)
}

func counts(nc *nats.Conn) {
	subscription := must(nc.SubscribeSync("t.count"))
	check(subscription.AutoUnsubscribe(2))
	for _, text := range []string{"a", "b", "c"} {
		check(nc.Publish("t.count", []byte(text)))
	}
	same(next(subscription)+next(subscription), "ab")
	_, err := nc.Request("t.count", nil, wait)
	same(err, nats.ErrNoResponders)
}

func echo(nc *nats.Conn) {
	verbose := func(options *nats.Options) error { options.Verbose = true; return nil }
	deaf := must(dial(nats.NoEcho(), verbose))
	defer deaf.Close()
	subscription := must(deaf.SubscribeSync("t.deaf"))
	check(deaf.Publish("t.deaf", []byte("own")))
	check(deaf.Flush())
	check(nc.Publish("t.deaf", []byte("other")))
	same(next(subscription), "other")
}

func sizes(nc *nats.Conn) {
	most := strings.Repeat("x", int(nc.MaxPayload()))
	same(ask(nc, "t.echo", most) == most, true)
	same(nc.Publish("t.x", []byte(most+"x")), nats.ErrMaxPayload)
}

func access(nc *nats.Conn) {
	_, err := dial(nats.Token("wrong"))
	says(err, "authorization violation")
	check(nc.Publish("forbidden", nil))
	says(<-faults, "permissions violation for publish")
	subscription := must(nc.SubscribeSync("forbidden"))
	says(<-faults, "permissions violation for subscription")
	check(subscription.Unsubscribe())
}

func jetstream(nc *nats.Conn) {
	js := must(nc.JetStream(nats.MaxWait(wait)))
	must(js.AddStream(&nats.StreamConfig{Name: "S", Subjects: []string{"t.jobs.*"}}))
	for i, id := range []string{"a", "b", "c", "a"} {
		ack := must(js.Publish("t.jobs.x", []byte(id), nats.MsgId(id)))
		same([]any{ack.Sequence, ack.Duplicate}, []any{uint64(i%3 + 1), i == 3})
	}
	says(js.PurgeStream("S"), "not supported")
	_, err := js.SubscribeSync("t.jobs.x")
	says(err, "not supported")

	consumer := must(js.PullSubscribe("t.jobs.*", "C"))
	jobs := must(consumer.Fetch(3))
	same(len(jobs), 3)
	check(jobs[0].InProgress())
	check(jobs[0].Ack())
	check(jobs[1].Term())
	check(jobs[2].NakWithDelay(time.Millisecond))
	again := must(consumer.Fetch(1))[0]
	same([]any{string(again.Data), must(again.Metadata()).NumDelivered}, []any{"c", uint64(2)})
	check(again.AckSync())
	_, err = consumer.Fetch(2, nats.MaxWait(100*time.Millisecond))
	same(err, nats.ErrTimeout)
	info := must(consumer.ConsumerInfo())
	same([]int{int(info.NumPending), info.NumAckPending}, []int{0, 0})
	check(consumer.Unsubscribe())
	check(js.DeleteStream("S"))
	_, err = js.StreamInfo("S")
	same(errors.Is(err, nats.ErrStreamNotFound), true)
}

func stop(nc *nats.Conn) {
	fmt.Println("ready")
	<-notices
	if other := os.Getenv("NATS_OTHER"); other != "" {
		<-returns
		same(nc.ConnectedAddr(), other)
		same(ask(nc, "t.echo", "moved"), "moved")
	}
}

func main() {
	nc := must(dial(
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { faults <- err }),
		nats.LameDuckModeHandler(func(*nats.Conn) { notices <- true }),
		nats.ReconnectHandler(func(*nats.Conn) { returns <- true }),
	))
	defer nc.Close()
	names := strings.Fields("headers groups requests counts echo sizes access jetstream stop")
	uses := []func(*nats.Conn){headers, groups, requests, counts, echo, sizes, access, jetstream, stop}
	for i, use := range uses {
		use(nc)
		fmt.Println(names[i])
	}
}
