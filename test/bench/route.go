package main

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
	"github.com/cordon/cordon/test/testenv"
)

// routeFirstByte charges the route for supctl exec too, which carries the word
// that the byte has come.
func routeFirstByte() measurement {
	return measurement{
		name:   "route-first-byte",
		about:  "a 4 KiB request on a warm connection, until the first byte of its streamed reply",
		rounds: 1000,
		prepare: func(t testing.TB) []contender {
			const host, key = "model.wild.test", "sk-bench-0123456789"
			s := harness.Start(t)
			t.Cleanup(s.World.Handle(host, model.New(key)))
			direct := probeJob{Stream: &streamJob{URL: "https://" + host, Key: key, CA: harness.ReadFile(t, s.World.CAFile)}}
			routed := probeJob{Stream: &streamJob{URL: "http://127.0.0.1:8787/api", Key: "placeholder"}}
			keyFile := harness.TempDir(t, harness.Alice, harness.File{Name: "key", Content: key}) + "/key"
			route := fmt.Sprintf("name=api,url=https://%s,header=x-api-key,file=%s,ca=%s,max-tokens=1000000000", host, keyFile, s.World.CAFile)
			return []contender{
				direct.onHost(t, "direct", s),
				direct.inSandbox(t, "with --allow and the key inside", s, "--allow", host),
				routed.inSandbox(t, "through a route", s, "--route", route),
			}
		},
	}
}

// A streamJob asks a model server for one streamed reply in each round.
type streamJob struct {
	URL, Key string
	// CA is empty for the authorities that the system trusts.
	CA string
	// NewConnection gives each round a connection of its own.
	NewConnection bool
	// MiB, if not 0, makes each round a download of that size.
	MiB int
}

func (job streamJob) serve(requests io.Reader, replies io.Writer) error {
	var roots *x509.CertPool
	if job.CA != "" {
		roots = x509.NewCertPool()
		roots.AppendCertsFromPEM([]byte(job.CA))
	}
	client := &http.Client{Timeout: testenv.Patience, Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots, MinVersion: tls.VersionTLS12}, ForceAttemptHTTP2: true,
	}}
	body := `{"model":"m","stream":true,"messages":[{"role":"user","content":"` + strings.Repeat("word", 1<<10) + `"}]}`
	lines := bufio.NewScanner(requests)
	for lines.Scan() {
		ask := job.ask
		if job.MiB > 0 {
			ask = job.download
		}
		if err := ask(client, body, replies); err != nil {
			return err
		}
		if job.NewConnection {
			client.CloseIdleConnections()
		}
	}
	return lines.Err()
}

func (job streamJob) ask(client *http.Client, body string, replies io.Writer) error {
	request, err := http.NewRequest(http.MethodPost, job.URL+"/v1/messages", strings.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("X-Api-Key", job.Key)
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err := io.ReadFull(response.Body, make([]byte, 1)); err != nil || response.StatusCode != http.StatusOK {
		return errors.Join(fmt.Errorf("%s answered %s", job.URL, response.Status), err)
	}
	if _, err := io.WriteString(replies, "\n"); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, response.Body) // so that the connection stays warm
	return err
}
