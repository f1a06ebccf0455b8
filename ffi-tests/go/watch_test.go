package ffitests

import (
	"bufio"
	"fmt"
	"net"
	"testing"

	"cgpin"
)

func TestAWatchReportsAnOverflowAndItsEnd(t *testing.T) {
	socket := t.TempDir() + "/s"
	listener := must(net.Listen("unix", socket))
	defer listener.Close()
	go func() {
		connection := must(listener.Accept())
		defer connection.Close()
		must(bufio.NewReader(connection).ReadBytes(0))
		for _, parameters := range []string{
			`{"sequence":4,"event":{"kind":"warning","message":"m"}}`,
			`{"sequence":4,"overflow":true}`,
			`{"sequence":9,"snapshot":{"grants":[],"sharedCpus":"0-2,5"}}`,
		} {
			must(fmt.Fprintf(connection, "{\"continues\":true,\"parameters\":%s}\x00", parameters))
		}
	}()

	client := must(cgpin.Connect(t.Context(), socket))
	watch := must(client.Watch(t.Context()))
	matches(t, client.Close(), nil)
	seen := ""
	for event := range watch.Events {
		seen += fmt.Sprintf("%d %s %q %v;", event.Sequence, event.Kind, event.Message, event.SharedCPUs.IDs())
	}
	same(t, seen, `4 warning "m" [];4 overflow "" [];9 snapshot "" [0 1 2 5];`)
	matches(t, watch.Err(), cgpin.ErrUnavailable)
}
