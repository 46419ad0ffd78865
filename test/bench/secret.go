package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
	"github.com/cordon/cordon/test/world"
)

func secretFirstByte() measurement {
	return withSecret("secret-first-byte", "a 4 KiB request on a warm HTTP/2 connection, until the first byte of its streamed reply", 1000, streamJob{})
}

func secretConnect() measurement {
	return withSecret("secret-connect", "the same on a new connection, with its lookup and handshake", 300, streamJob{NewConnection: true})
}

func secretDownload() measurement {
	return withSecret("secret-download", fmt.Sprintf("download %d MiB over HTTP/2", downloadMiB), 10, streamJob{MiB: downloadMiB})
}

// withSecret compares a job in a sandbox that holds the key with one in a sandbox that has a secret.
func withSecret(name, about string, rounds int, job streamJob) measurement {
	return measurement{
		name: name, about: about, rounds: rounds,
		prepare: func(t testing.TB) []contender {
			const host, key, placeholder = "model.wild.test", "sk-bench-0123456789", "sk-placeholder-0123456789"
			s := harness.Start(t)
			t.Cleanup(s.World.SetCacheable(host, usualTTL, world.ServerA))
			if job.MiB == 0 {
				t.Cleanup(s.World.Handle(host, model.New(key)))
			}
			job.URL = "https://" + host
			plain, inspected := job, job
			plain.Key, plain.CA, inspected.Key = key, harness.ReadFile(t, s.World.CAFile), placeholder
			keyFile := harness.TempDir(t, harness.Alice, harness.File{Name: "key", Content: key}) + "/key"
			secret := fmt.Sprintf("host=%s,file=%s,placeholder=%s,ca=%s", host, keyFile, placeholder, s.World.CAFile)
			return []contender{
				probeJob{Stream: &plain}.onHost(t, "direct", s),
				probeJob{Stream: &plain}.inSandbox(t, "with --allow and the key inside", s, "--allow", host),
				probeJob{Stream: &inspected}.inSandbox(t, "with --secret", s, "--secret", secret),
			}
		},
	}
}

func (job streamJob) download(client *http.Client, _ string, replies io.Writer) error {
	request, err := http.NewRequest(http.MethodGet, fmt.Sprint(job.URL, "/mb/", job.MiB), nil)
	if err != nil {
		return err
	}
	request.Header.Set("X-Api-Key", job.Key)
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	// The wrapper hides Discard's ReadFrom, whose small buffer would be what is measured.
	if size, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, response.Body, make([]byte, 1<<20)); size != int64(job.MiB)<<20 {
		return errors.Join(fmt.Errorf("%s answered %s with %d bytes", job.URL, response.Status, size), err)
	}
	_, err = io.WriteString(replies, "\n")
	return err
}
