// Package ffitests tests the Go package and the socket on a real kernel, under `make test-ffi`.
package ffitests

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"cgpin"
)

func TestMain(m *testing.M) {
	if words, _ := os.ReadFile("/proc/cmdline"); !strings.Contains(string(words), "cgpin.guest=1") {
		fmt.Fprintln(os.Stderr, "these tests need a guest; use make test-ffi")
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// must stops the program, which unlike t.Fatal works on any goroutine and inside an expression.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func same[T comparable](t *testing.T, found, expected T) {
	t.Helper()
	if found != expected {
		t.Fatalf("found %v instead of %v", found, expected)
	}
}

func matches(t *testing.T, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Fatalf("found %v instead of %v", err, target)
		}
	}
}

func exclusive(name string, cpus int) cgpin.AdmitRequest {
	members := []cgpin.MemberSpec{{Resources: cgpin.Resources{ExclusiveCPUs: &cpus}}}
	return cgpin.AdmitRequest{Workload: cgpin.WorkloadSpec{Name: name, Members: members}}
}

func allowedCPUs(status []byte) cgpin.IDSet {
	return cgpin.IDSet(regexp.MustCompile(`Cpus_allowed_list:\s*(\S+)`).FindSubmatch(status)[1])
}

func cpusOf(pid int) cgpin.IDSet {
	return allowedCPUs(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))))
}

func start(t *testing.T, name string, arguments ...string) *exec.Cmd {
	cmd := exec.Command(name, arguments...)
	cmd.Stderr = os.Stderr
	matches(t, cmd.Start(), nil)
	t.Cleanup(func() { stop(cmd, syscall.SIGTERM) })
	return cmd
}

// stop does nothing to a command that has been stopped.
func stop(cmd *exec.Cmd, signal syscall.Signal) {
	if cmd.Process.Signal(signal) == nil {
		_ = cmd.Wait()
	}
}

// startDaemon returns once the daemon answers.
func startDaemon(t *testing.T) (*exec.Cmd, *cgpin.Client) {
	daemon := start(t, "cgpind", "--log-file", "/run/cgpind.log")
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for {
		client, err := cgpin.Connect(ctx, "")
		if err == nil {
			t.Cleanup(func() { client.Close() })
			must(client.List(ctx))
			return daemon, client
		}
		matches(t, err, cgpin.ErrUnavailable)
		matches(t, ctx.Err(), nil)
		time.Sleep(20 * time.Millisecond)
	}
}
