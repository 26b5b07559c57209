# ansible-playbook -i inventory deploy.yml -e web_image=registry.example.com/web:1.5.0
- name: Release web
  hosts: all
  become: true
  gather_facts: false
  serial: 1 # Release to one host at a time, and stop at the first host that fails.
  vars:
    cutover_dir: /etc/cutover
    web_listen: 8080
    web_port: 3000
  tasks:
    - name: Put the manifest in place, unless it is invalid
      ansible.builtin.template:
        src: web.yaml.j2
        dest: "{{ cutover_dir }}/web.yaml"
        mode: "0600"
        validate: "cutover validate -f %s --as {{ (cutover_dir ~ '/web.yaml') | quote }}"

    # This is a task and not a handler, because a handler runs only if the file has changed. A release that failed in
    # an earlier run must fail the play again.
    - name: Wait until the service has converged
      ansible.builtin.command: cutover wait web --timeout 10m
      changed_when: false
